"""`gradvitals.run` puts this folder on PYTHONPATH. It takes itself off `sys.path`, and runs the file that it hides."""

import os
import sys
from contextlib import suppress

sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]

with suppress(Exception):  # the script may start a Python of another environment, or one that is too old for this
    from gradvitals import autostart

    autostart.start()

_this = sys.modules.pop(__name__)
try:
    __import__(__name__)
except ModuleNotFoundError as error:
    if error.name != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _this)
