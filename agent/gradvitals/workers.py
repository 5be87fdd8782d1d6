"""Tells when `attach` is running only because a worker of multiprocessing imports the training script again.

A worker that is spawned, or comes from the fork server, must import the script to find its functions and classes. The
fork server is Python's default, so every DataLoader worker does this.
"""

import itertools
import sys
import traceback

_SCRIPT_IN_A_WORKER = "__mp_main__"
_IMPORTER = "importlib._bootstrap"
_WORKER_PACKAGES = "multiprocessing", "multiprocess"  # the second is the fork that Hugging Face datasets uses


def is_repeating_parent() -> bool:
    """Whether the caller is top-level code that the worker's parent has already run.

    That is the script, and any module that is imported to unpickle the worker's task.
    """
    callers = _callers()
    importers = {module for (inner, _), (module, _) in itertools.pairwise(callers) if inner == _IMPORTER}
    packages = {module.partition(".")[0] for module in importers}
    is_unpickling = _is_worker(callers) and not packages.isdisjoint({*_WORKER_PACKAGES, "dill"})
    return is_unpickling or (_SCRIPT_IN_A_WORKER, "<module>") in callers


def is_importing() -> bool:
    """Whether the caller is top-level code of the script or of any other module, in a worker."""
    callers = _callers()
    is_in_import = any(module == _IMPORTER for module, _ in callers)
    return (is_in_import and _is_worker(callers)) or (_SCRIPT_IN_A_WORKER, "<module>") in callers


def _is_worker(callers: list[tuple[str, str]]) -> bool:
    return any(module.partition(".")[0] in _WORKER_PACKAGES for module, _ in callers)


def _callers() -> list[tuple[str, str]]:
    """The module and the function of each frame on the stack, from the innermost."""
    frames = traceback.walk_stack(sys._getframe(1))
    return [(str(frame.f_globals.get("__name__")), frame.f_code.co_name) for frame, _ in frames]
