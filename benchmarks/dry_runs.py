"""Time `shapecheck run` on training scripts, against the time that their imports alone take.

    python benchmarks/dry_runs.py SCRIPT... [--gpu h100]

Each figure is from a fresh process. Times are CPU seconds, children included, so that other work
on the machine matters little. It needs a POSIX system.
"""

import argparse
import ast
import os
import subprocess
import sys
from pathlib import Path

from tabulate import tabulate


def measure(*arguments, folder):
    """The CPU seconds, the peak of resident memory in bytes, and the exit code of one Python."""
    child = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    unit = 1 if sys.platform == "darwin" else 1024
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * unit, child.returncode


def imports_of(script):
    statements = ast.parse(script.read_bytes()).body
    return "\n".join(
        ast.unparse(line) for line in statements if isinstance(line, ast.Import | ast.ImportFrom)
    )


def row(script, options):
    imports, _, _ = measure("-c", imports_of(script), folder=script.parent)
    command = ["-m", "shapecheck", "run", *options, script.name]
    seconds, memory, code = measure(*command, folder=script.parent)
    return script.stem, imports, seconds, seconds / imports, memory / 1e9, code


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("scripts", nargs="+", type=Path)
    given, options = parser.parse_known_args()
    rows = [row(script, options) for script in given.scripts]
    headers = ["Script", "Imports (s)", "Dry run (s)", "Ratio", "Memory (GB)", "Exit code"]
    print(tabulate(rows, headers, tablefmt="github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
