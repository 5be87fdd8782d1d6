"""Runs a PyTorch training script with no edit, and watches the optimizers that it uses.

usage: python -m gradvitals.run SCRIPT [ARGUMENT...]
       python -m gradvitals.run -m MODULE [ARGUMENT...]
       torchrun [OPTION...] -m gradvitals.run SCRIPT [ARGUMENT...]

GRADVITALS_RUN names the run. GRADVITALS_ENDPOINT and GRADVITALS_TOKEN lead to a collector; with no endpoint, an
embedded one starts and logs its address.
"""

import os
import sys
from typing import NoReturn

from gradvitals import autostart

_NAME = "gradvitals.run"


def main() -> None:
    """Becomes a plain `python SCRIPT`, so the script's argv, `__main__`, tracebacks and exit code are its own."""
    arguments = sys.argv[1:]
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__, end="")
        return
    if arguments in ([], ["-m"]):
        _refuse(f"name the script to run, as in: python -m {_NAME} train.py")
    if arguments[0] != "-m" and arguments[0].startswith("-"):
        _refuse(f"unknown option {arguments[0]}; the script's own arguments go after its name (see --help)")
    if arguments[0] != "-m" and not os.path.exists(arguments[0]):
        _refuse(f"there is no script {arguments[0]!r} in {os.getcwd()}")
    if sys.flags.ignore_environment or sys.flags.no_site:
        _refuse("it cannot work under python -E, -I or -S; call gradvitals.attach in the script instead")
    os.execve(sys.executable, [sys.executable, *_interpreter_options(), *arguments], autostart.environment())


def _interpreter_options() -> list[str]:
    """Those before `-m gradvitals.run`, such as the `-u` of torchrun. Python also reads `-um NAME` and `-mNAME`."""
    *options, last = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    last = options.pop() if last == _NAME else last.removesuffix(_NAME)
    return [*options, last[:-1]] if last != "-m" and last.startswith("-") else options


def _refuse(reason: str) -> NoReturn:
    print(f"{_NAME}: {reason}", file=sys.stderr)
    sys.exit(2)


if __name__ == "__main__":
    main()
