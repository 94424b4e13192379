"""What a notebook finds in place of IPython's shell: the magics that can bear on a model."""

from __future__ import annotations

import os
import runpy
import shlex
import subprocess
import sys
from collections.abc import Awaitable
from pathlib import Path
from typing import Any


class Shell:
    """Runs `%cd`, `%env`, `%run`, `%%writefile` and `x = !command`; the rest do nothing."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.user_ns = namespace

    def run_line_magic(self, name: str, line: str) -> None:
        if name == "cd":
            os.chdir(self._path(line))
            sys.path.insert(0, str(Path.cwd()))
        elif name in ("env", "set_env"):
            variable, is_set, value = self._expanded(line).partition("=" if "=" in line else " ")
            if is_set:
                os.environ[variable.strip()] = value.strip()
        elif name == "run":
            self._run(shlex.split(self._expanded(line)))

    def run_cell_magic(self, name: str, line: str, cell: str) -> None:
        if name in ("writefile", "file"):
            mode = "a" if {"-a", "--append"}.intersection(line.split()) else "w"
            with self._path(line).open(mode, encoding="utf-8") as file:
                file.write(cell)

    def system(self, command: str) -> None:
        """`!command` is run for its effect, which the sandbox would not allow."""

    def getoutput(self, command: str) -> list[str]:
        return subprocess.getoutput(self._expanded(command)).splitlines()

    def _run(self, words: list[str]) -> None:
        while words[0].startswith("-"):
            del words[0]
        own_arguments, sys.argv = sys.argv, words
        try:
            made = runpy.run_path(words[0], self.user_ns, "__main__")
        finally:
            sys.argv = own_arguments
        self.user_ns.update({name: made[name] for name in made if not name.startswith("__")})

    def _path(self, line: str) -> Path:
        """The rest of the line after any options, which may hold spaces."""
        words = [word for word in self._expanded(line).split(" ") if not word.startswith("-")]
        return Path(" ".join(words).strip("'\" ") or "~").expanduser()

    def _expanded(self, line: str) -> str:
        """With `$name` and `{expression}` filled in. IPython too leaves alone what fails."""
        from IPython.utils.text import DollarFormatter

        try:
            return str(DollarFormatter().vformat(line, [], dict(self.user_ns)))
        except (NameError, SyntaxError, ValueError):
            return line


def get_ipython() -> Shell:
    return Shell(sys._getframe(1).f_globals)


def display(*objects: object, **options: object) -> None:
    """A notebook has it without an import."""


def _awaited(awaitable: Awaitable[Any]) -> Any:
    import asyncio

    return asyncio.run(asyncio.wait_for(awaitable, None))
