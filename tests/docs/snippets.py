"""Reading the code blocks of a page, and running them as its reader would.

A block with a `title` is saved under that name. A Python block is a script of its own, and a shell block has one
command a line. A `text` block says what the block before it prints.
"""

import contextlib
import io
import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from torch_unlearn.cli.main import main

ROOT = Path(__file__).parents[2]
FENCE = re.compile(r'^```(\w*)(?: title="(.+?)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)


@dataclass
class Block:
    language: str
    title: str
    text: str


def blocks_of(page: str) -> list[Block]:
    return [Block(*parts) for parts in FENCE.findall((ROOT / page).read_text(encoding="utf-8"))]


def run_block(block: Block) -> str:
    """Run a block in the working folder, and return what it prints."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        if block.title:
            Path(block.title).write_text(block.text, encoding="utf-8")
        elif block.language == "python":
            exec(compile(block.text, "<snippet>", "exec"), {"__name__": "__main__"})
        else:
            assert block.language == "sh", f"No way to run a block of {block.language!r}"
            for line in block.text.splitlines():
                run_command(line)
    return printed.getvalue()


def run_command(line: str) -> None:
    """Run one line. It must exit with 0, unless its comment gives another code."""
    program, *arguments = shlex.split(line, comments=True)
    if "pip install" in line:
        # .ci/run installs the package, and runs the demo and the tests.
        return
    if program == "cd":
        os.chdir(*arguments)
        return
    program = sys.executable if program == "python" else program
    code = main(arguments) if program == "torch-unlearn" else subprocess.call([program, *arguments])
    said = re.search(r"# exits with (\d+)", line)
    assert code == (int(said[1]) if said else 0), line
