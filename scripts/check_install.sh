#!/usr/bin/env bash
# Install isocost without PyTorch, away from the checkout, and use it. The source is a wheel built
# from the checkout, or the pip requirement given, such as "git+file://$PWD".
set -euo pipefail
checkout=$(realpath "$(dirname "$0")/..")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

python3 -m venv venv
export PATH="$scratch/venv/bin:$PATH"
[ $# -gt 0 ] || pip wheel -q --no-deps "$checkout"
pip install -q "${1:-$(ls isocost-*.whl)}"

isocost plan --budget 200k --gpu h100 --report plan.html >/dev/null
isocost fit example:ladder >/dev/null
isocost compare example:shapes --speeds example:speeds --price 0.05 >/dev/null
isocost study "$checkout/examples/ladder.toml" --dry-run >/dev/null
refusal=$(! isocost train "$checkout/examples/tiny.toml" --out run 2>&1)
grep -qF '.[train]' <<<"$refusal"

python - <<'END'
import subprocess
from urllib.request import ProxyHandler, build_opener

command = ["isocost", "lab", "--port", "0", "--no-browser"]
with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as lab:
    try:
        address = next(word for word in lab.stdout.readline().split() if "://" in word)
        for page in ("", "lab.js", "answer?budget=1k"):
            build_opener(ProxyHandler({})).open(address + page).read()
    finally:
        lab.terminate()
END
echo "The installed package works."
