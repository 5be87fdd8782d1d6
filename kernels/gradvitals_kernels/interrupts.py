"""Tells the host program's exceptions from ours, where a signal handler raises one in the middle of our code."""

import inspect
import itertools
import signal
import traceback


def reraise_if_signalled(error: BaseException) -> None:
    """Call it wherever an exception is swallowed: a job's timeout or preemption must still reach its loop."""
    handlers = [getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()]
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for outer, inner in itertools.pairwise(frames):
        # A handler may be no plain function, or have reset itself. It was still handed the frame that it interrupted.
        arguments = inspect.getargvalues(inner)
        rest = arguments.locals.get(arguments.varargs or "")
        given = [*map(arguments.locals.get, arguments.args), *(rest if type(rest) is tuple else ())]
        if inner.f_code in handlers or any(value is outer for value in given):
            raise error
