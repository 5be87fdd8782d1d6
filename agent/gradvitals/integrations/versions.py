"""Says in one line that a framework is missing, or is not a release that its integration supports."""

import importlib
import logging
import re
from types import ModuleType

from gradvitals.log import say


def require(name: str, *, oldest: tuple[int, int], below: int) -> ModuleType:
    """Raises for a release before `oldest`. Major release `below` and on may well work, so they get a warning."""
    package, wanted = name.partition(".")[0], f">={oldest[0]}.{oldest[1]},<{below}"
    needs, advice = f"this integration of gradvitals needs {package}", f"pip install '{package}{wanted}'"
    try:
        module = importlib.import_module(name)
    except ImportError as error:
        raise ModuleNotFoundError(f"{needs}, and cannot import it ({error}): {advice}", name=package) from None
    version = str(getattr(module, "__version__", "of no known version"))
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if release < oldest:
        raise ImportError(f"{needs}, and found {package} {version}: {advice}", name=package)
    if release[0] >= below:
        say(logging.WARNING, f"{package} {version} is newer than the releases that gradvitals supports ({wanted})")
    return module
