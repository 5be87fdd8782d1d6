"""What the process is doing between steps, which tells a long evaluation from a hang. It costs the loop nothing."""

import itertools
import os
import sys
import sysconfig
import threading
import traceback
from types import FrameType

from gradvitals_protocol.messages import Pulse
from gradvitals_protocol.text import clean_name

clock = itertools.count()  # goes on with each step of any stream, and with each call of a watched module
_LIBRARIES = "<frozen", *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
overhead_s = [0.0]  # in the agent's calls, since a step last took it
_IDLE_TO_LOOK_S = 1.0
_DEBUGGER_PROMPTS = {("pdb.py", "_cmdloop"), ("pydevd.py", "_do_wait_suspend")}


def place_of(stack: list[tuple[FrameType, int]]) -> str:
    """The innermost line of the user's own code, and the library's function that it has led to."""
    own = (pair for pair in reversed(stack) if not pair[0].f_code.co_filename.startswith(_LIBRARIES))
    frame, line = next(own, stack[-1])
    inside = "" if frame is stack[-1][0] else f" > {stack[-1][0].f_code.co_name}"
    return clean_name(f"{frame.f_code.co_name} ({os.path.basename(frame.f_code.co_filename)}:{line}){inside}")


class Activity:
    def __init__(self, now_s: float) -> None:
        self.thread = threading.get_ident()  # that takes the steps
        self._reading, self._active_s = "", now_s

    def pulse(self, now_s: float, *, is_held_up: bool) -> Pulse:
        if (reading := repr(clock)) != self._reading:  # `next` would itself move it on
            self._reading, self._active_s = reading, now_s
        place = None
        if now_s - self._active_s >= _IDLE_TO_LOOK_S and (frame := sys._current_frames().get(self.thread)):
            place = place_of(list(traceback.walk_stack(frame))[::-1])
            if _is_in_debugger(frame):
                self._active_s = now_s
        return Pulse(float(now_s - self._active_s), place, is_held_up)


def _is_in_debugger(frame: FrameType) -> bool:
    """Whether a debugger is waiting for its user, as opposed to running the program."""
    return any(
        (os.path.basename(caller.f_code.co_filename), caller.f_code.co_name) in _DEBUGGER_PROMPTS
        for caller, _ in traceback.walk_stack(frame)
    )
