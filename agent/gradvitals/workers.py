"""Tells when `attach` is running only because a worker of multiprocessing imports the training script again.

A worker that is spawned, or comes from the fork server, must import the script to find its functions and classes. The
fork server is Python's default, so every DataLoader worker does this.
"""

import sys
import traceback

_SCRIPT_IN_A_WORKER = "__mp_main__"


def is_repeating_script() -> bool:
    """Whether the caller is top-level code of the script, which the worker's parent has already run."""
    return (_SCRIPT_IN_A_WORKER, "<module>") in _callers()


def is_importing() -> bool:
    """Whether the caller is top-level code of the script or of any other module, in a worker."""
    modules = {module for module, _ in _callers()}
    is_worker = any(module.startswith("multiprocess") for module in modules)  # Hugging Face datasets has its own fork
    return is_repeating_script() or (is_worker and "importlib._bootstrap" in modules)


def _callers() -> set[tuple[str, str]]:
    """The module and the function of each frame on the stack."""
    frames = traceback.walk_stack(sys._getframe(1))
    return {(str(frame.f_globals.get("__name__")), frame.f_code.co_name) for frame, _ in frames}
