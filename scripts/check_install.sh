#!/usr/bin/env bash
# Install a wheel of the checkout as a user would, and do its main job: once bare, and once with each
# extra alone, each in a clean environment at the newest versions that pip picks. Name some of bare,
# train, datasets, models, parquet, prices and tensorboard to check only those.
#
# The newest PyTorch is a CUDA build of several GB. Set TORCH to another requirement to use that.
set -euo pipefail
checkout=$(realpath "$(dirname "$0")/..")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH

bare() {
  isocost plan --budget 200k --gpu h100 --report plan.html
  isocost fit example:ladder
  isocost compare example:shapes --speeds example:speeds --price 0.05
  isocost study "$checkout/examples/ladder.toml" --dry-run
  refusal=$(! isocost train "$checkout/examples/tiny.toml" --out run 2>&1)
  grep -qF '.[train]' <<<"$refusal"
  python - <<'PYTHON'
import subprocess
from urllib.request import ProxyHandler, build_opener

command = ["isocost", "lab", "--port", "0", "--no-browser"]
with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as lab:
    try:
        address = next(word for word in lab.stdout.readline().split() if "://" in word)
        for page in ("", "charts.js", "static/main.js", "answer?budget=1k"):
            build_opener(ProxyHandler({})).open(address + page).read()
    finally:
        lab.terminate()
PYTHON
}

train() {
  isocost prepare stdlib --tokenizer bpe --vocab 1024 --max-tokens 100k --out trained
  isocost prepare stdlib --tokenizer trained/tokenizer.json --max-tokens 100k --out corpus
  cmp trained/train-00000.tokens corpus/train-00000.tokens
  cat >run.toml <<'TOML'
tokens = "10k"
shape = { width = 32, layers = 1 }
data = { corpus = "corpus", context = 32, validation_tokens = 512 }
TOML
  isocost train run.toml --out run --json | grep -q '"final_loss": [0-9]'
  isocost bench 32x1 --vocab 256 --context 32 --steps 1 --repeats 1
  python -c 'import isocost.studies.launch.slurm'
}

datasets() {
  mkdir texts
  python -c 'for n in range(2000): print(f"{{\"text\": \"document {n}\"}}")' >texts/train.jsonl
  HF_HOME=$PWD/cache HF_HUB_OFFLINE=1 isocost prepare hf:texts --out corpus
  test -s corpus/train-00000.tokens
}

models() {
  echo '{"model_type": "mamba2"}' >config.json
  isocost count config.json --json | grep -qF '"recurrent_layers": 64'
}

parquet() {
  python - <<'PYTHON'
import pandas as pd

pd.DataFrame({"params": [1e8], "tokens": [2e9], "loss": [3.25]}).to_parquet("runs.parquet")
pd.DataFrame({"text": [f"document {n}" for n in range(2000)]}).to_parquet("text.parquet")
PYTHON
  isocost runs runs.parquet --json | grep -qF 3.25
  isocost prepare text.parquet --out corpus
}

prices() {
  # A price list of our own, published as gpuhunt publishes its lists, so that nothing is fetched.
  python - <<'PYTHON'
from pathlib import Path
from zipfile import ZipFile

Path("lists/verda/1").mkdir(parents=True)
Path("lists/verda/version").write_text("1")
with ZipFile("lists/verda/1/catalog.zip", "w") as archive:
    archive.writestr(
        "verda.csv",
        "instance_name,location,price,cpu,memory,gpu_count,gpu_name,gpu_memory,spot,disk_size\n"
        "8H100,FIN-01,18.0,8,64,8,H100,80,False,\n",
    )
PYTHON
  GPUHUNT_CATALOG_URL=file://$PWD/lists isocost gpus --refresh -o prices.toml
  isocost gpus h100 --gpu-file prices.toml --json | grep -qF '"price": 2.25'
}

tensorboard() {
  python - <<'PYTHON'
from tensorboard.summary import Writer

writer = Writer("events")
for step, loss in ((100, 4.5), (200, 3.25)):
    writer.add_scalar("val_loss", loss, step)
writer.close()
PYTHON
  isocost runs events --json | grep -qF 3.25
}

python3 -m venv "$scratch/tools"
pip() { "$scratch/tools/bin/python" -m pip --disable-pip-version-check "$@"; }
pip wheel -q --no-deps -w "$scratch" "$checkout"
wheel=$(ls "$scratch"/isocost-*.whl)
[ $# -gt 0 ] || set -- bare train datasets models parquet prices tensorboard

for job in "$@"; do
  case $job in
    bare) wanted=("$wheel") ;;
    train | models) wanted=("${wheel}[$job]" "${TORCH:-torch}") ;;
    *) wanted=("${wheel}[$job]") ;;
  esac
  mkdir "$scratch/$job"
  (
    cd "$scratch/$job"
    python3 -m venv --without-pip venv
    pip --python venv/bin/python install -q --no-compile "${wanted[@]}"
    PATH="$PWD/venv/bin:$PATH" "$job" >/dev/null
  )
  rm -rf "${scratch:?}/$job"
  echo "The $job install works."
done
