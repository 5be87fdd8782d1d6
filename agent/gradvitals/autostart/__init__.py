"""How `gradvitals.run` gets into the script's process, and into the workers that it spawns or launches again.

Python imports `path/sitecustomize.py` as it starts. That must cost next to nothing and leave torch to the script, which
may first set variables that torch reads. So it only waits for torch's `Optimizer` class, and then for an instance.
"""

import atexit
import functools
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# "PID:PATH": the script's process, and a file that any process removes once it watches something.
_VARIABLE = "GRADVITALS_AUTOSTART"
# The nearest process, of this one and those that led to it, that has watched something.
WATCHER = "GRADVITALS_AUTOSTART_WATCHER"
_NOTHING_WATCHED = (
    "gradvitals: nothing was watched, because the script trained with no torch.optim.Optimizer. For any other kind of "
    "loop, use gradvitals.Agent."
)


def environment() -> dict[str, str]:
    """For the interpreter that is about to replace this process."""
    import tempfile

    descriptor, marker = tempfile.mkstemp(prefix="gradvitals-run-")
    os.close(descriptor)
    paths = os.path.join(os.path.dirname(__file__), "path"), os.environ.get("PYTHONPATH")
    ours = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), _VARIABLE: f"{os.getpid()}:{marker}", WATCHER: ""}
    return {**os.environ, **ours}


def start() -> None:
    process, _, marker = os.environ.get(_VARIABLE, "").partition(":")
    if marker:
        sys.meta_path.insert(0, _Finder(functools.partial(_remove, marker)))
        atexit.register(_tell_if_unwatched, process, marker)


def _remove(marker: str) -> bool:
    try:
        os.unlink(marker)
    except OSError:
        return False
    return True


def _tell_if_unwatched(process: str, marker: str) -> None:
    if process == str(os.getpid()) and _remove(marker) and not hasattr(sys, "last_exc"):  # a traceback says enough
        print(_NOTHING_WATCHED, file=sys.stderr)


class _Finder:
    def __init__(self, on_found: Callable[[], object]) -> None:
        self._on_found = on_found

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "torch.optim.optimizer" or (spec := PathFinder.find_spec(name, path, target)) is None:
            return None
        loader: Any = spec.loader
        load = loader.exec_module

        def load_and_wrap(module: ModuleType) -> None:
            del loader.exec_module
            load(module)
            for method in ("__init__", "__setstate__"):  # the second for one that was pickled
                setattr(module.Optimizer, method, self._noticing(getattr(module.Optimizer, method)))

        loader.exec_module = load_and_wrap
        return spec

    def _noticing(self, original: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(original)
        def method(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            from gradvitals.log import guarded

            original(optimizer, *args, **kwargs)
            guarded(self._notice)(optimizer)

        return method

    def _notice(self, optimizer: Any) -> None:
        self._discovery.notice(optimizer)

    @functools.cached_property
    def _discovery(self) -> Any:
        from gradvitals.autostart.discovery import Discovery

        return Discovery(self._on_found)
