"""The `shapecheck` process: the command, without the costs that a short-lived process can skip."""

import gc
import os
import sys
from contextlib import suppress
from typing import NoReturn


def main() -> NoReturn:
    gc.disable()  # importing torch makes a million objects that all stay alive

    from shapecheck.cli.command import command
    from shapecheck.support.terminal import secure_streams

    secure_streams()
    try:
        command(prog_name="shapecheck", windows_expand_args=False)
    except SystemExit as stop:
        status = int(stop.code or 0)
    except OSError as error:  # click prints --help and --version itself
        print(f"error: cannot write to stdout: {error.strerror}", file=sys.stderr)
        status = 2
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):  # a reader such as `head` has left
            stream.flush()
    os._exit(status)  # tearing torch down takes longer than the check did


if __name__ == "__main__":
    main()
