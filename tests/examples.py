"""Runs the examples of a page of the manual, in order, as one program.

A fence with `title="a.csv"` is saved as that file. One with `needs="slurm"` cannot run here, so only the options of
its `eadrm` commands are checked.
"""

import os
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

from eadrm_dist.cli import main

ROOT = Path(__file__).resolve().parents[1]
TIMEOUT_SECONDS = 900
FENCE = re.compile(r"^ *```(\w*)(.*?)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
PLAIN_COMMAND = re.compile(r"eadrm [^|&;<>$*`\\]*")


def iter_example_blocks(page_text):
    """Yield the language, fence options, code and line offset of each fenced block that is part of an example."""
    for match in FENCE.finditer(page_text):
        language = match[1]
        options = dict(re.findall(r'(\w+)="(.*?)"', match[2]))
        if options or language in ("python", "sh"):
            yield language, options, textwrap.dedent(match[3]), page_text.count("\n", 0, match.start(3))


def execute_examples(page_text):
    """Execute the blocks of `page_text` in the current process and directory, with one shared namespace."""
    namespace = {"__name__": "__main__"}
    for language, options, code, line_offset in iter_example_blocks(page_text):
        lines = code.splitlines()
        commands = [shlex.split(line, comments=True)[1:] for line in lines if PLAIN_COMMAND.fullmatch(line)]
        if "title" in options:
            Path(options["title"]).write_text(code)
        elif "needs" in options:
            for name, *arguments in (command for command in commands if command[0] != "--version"):
                main.commands[name].make_context(name, arguments)
        elif language == "python":
            exec(compile("\n" * line_offset + code, "page", "exec"), namespace)  # tracebacks give the page's lines
        elif len(commands) == len(lines):  # starting a process per command would dominate the run time
            for arguments in commands:
                main(arguments, standalone_mode=False)
        else:
            subprocess.run(["bash", "-eo", "pipefail", "-c", code], check=True)


def run_examples(page_text, directory):
    """Run the examples of `page_text` in a subprocess in `directory`, and return the completed process."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "MPLBACKEND": "agg", "COLUMNS": "110"}
    command = [sys.executable, "-P", __file__]
    return subprocess.run(
        command,
        input=page_text,
        cwd=directory,
        env=environment,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )


if __name__ == "__main__":
    execute_examples(sys.stdin.read())
