"""Run the commands of docs/tutorial.md, and write what they print below each.

Usage: python scripts/write_tutorial.py

Each `text` block keeps as many paragraphs of the output as it has now.
"""

import re
import subprocess
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

PAGE = Path(__file__).parent.parent / "docs" / "tutorial.md"
STEP = re.compile(r"(```sh\n(.*?)```\n)(?:\n```text\n(.*?)```\n)?", re.DOTALL)


def with_output(folder, step):
    block, commands, shown = step.groups()
    printed = subprocess.check_output(["bash", "-ec", commands], cwd=folder, text=True)
    if shown is None:
        return block
    paragraphs = printed.strip().split("\n\n")[: shown.count("\n\n") + 1]
    return "{}\n```text\n{}\n```\n".format(block, "\n\n".join(paragraphs))


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        PAGE.write_text(STEP.sub(partial(with_output, folder), PAGE.read_text()))
