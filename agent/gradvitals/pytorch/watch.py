"""What the captures of one `attach` share: forward, the user's note, and a lookout for unseen updates."""

import weakref
from typing import TYPE_CHECKING, Any

import torch

from gradvitals.activity import clock
from gradvitals.notes import Note
from gradvitals.pytorch import internals
from gradvitals.pytorch.forward import Forward
from gradvitals.pytorch.probe import look_at, with_values
from gradvitals.pytorch.trace import Culprit, Trace, first_root
from gradvitals.stream import Stream
from gradvitals_kernels.later import Soon, is_known, value_of, when_known

if TYPE_CHECKING:
    from gradvitals.pytorch.capture import Capture

_UNSEEN = (
    "the weights are changing, but no watched optimizer has stepped in {count} backwards, so those updates go "
    "unchecked. Attach to the optimizer whose `step` the loop calls, again each time that it is rebuilt."
)


class Watch:
    """The captures and the model own this. It holds them weakly, and the streams close when it is gone."""

    def __init__(
        self, model: torch.nn.Module, streams: list[Stream], forward: Forward, missing: dict[str, str], *, trace: bool
    ) -> None:
        self.missing_hooks = missing  # the kind of each target that this torch lacks
        self.captures: weakref.WeakSet[Capture] = weakref.WeakSet()
        self.streams, self.stream, self.forward = streams, streams[0], forward
        self._traces = trace
        self._trace: Trace | None = None
        self.backwards = 0  # of any model, since `attach`
        self.in_update = False
        self._model = weakref.ref(model)
        self._note: Note | None = None
        self._note_used_by: set[int] = set()
        self._last_step_at, self._most_backwards = 0, 1
        self._next_look = 2
        self._weights: list[Any] = []  # at each look since the last step
        weakref.finalize(self, forward.stop).atexit = False
        for stream in streams:
            weakref.finalize(self, stream.close_in_background).atexit = False

    def note(self, loss: Any, batch: object, skipped: bool, loss_scale: Any) -> None:
        if self._note is None or self._note_used_by:
            self._note, self._note_used_by = Note(), set()
        self._note.add(loss, loss_scale, batch, self.stream.once)
        captures = list(self.captures)
        for capture in captures:
            capture.noted()
        if skipped:  # of optimizers that take turns, it is the turn of those that have waited longest
            captures = [capture for capture in captures if capture.has_gradient] or captures
            longest = min((capture.stepped_at for capture in captures), default=0)
            for capture in captures:
                if capture.stepped_at == longest:
                    capture.skip()

    @property
    def unused_note(self) -> Note | None:
        return None if self._note_used_by else self._note

    def take_note(self, capture: object) -> Note | None:
        """A note is for the next optimizer to step, and for any other that steps before the next backward."""
        if self._note is None or id(capture) in self._note_used_by:
            return None
        self._note_used_by.add(id(capture))
        return self._note

    def stepped(self) -> None:
        self._most_backwards = max(self._most_backwards, self.backwards - self._last_step_at)
        self._last_step_at, self._next_look = self.backwards, 2 * self._most_backwards
        if self._weights:
            self._weights = []
            self.stream.withdraw_notice(_UNSEEN.format(count=0))

    def before_backward(self, loss: Any, roots: Any) -> None:
        self.forward.end_pass(loss)
        if self._traces and not internals.is_autograd_compiled():
            self._end_trace()  # of a backward that raised
            if (root := first_root(roots)) is not None:
                self._trace = Trace(root)
                self._trace.arm()

    def before_replay(self) -> None:
        """A loop that only replays a CUDA graph has not stalled."""
        next(clock)

    def _end_trace(self) -> Culprit | None:
        trace, self._trace = self._trace, None
        return trace.disarm() if trace else None

    def after_backward(self, root: object) -> None:
        if self._traces:
            self.forward.add_traced(self._end_trace())
        if self._note_used_by:
            self._note, self._note_used_by = None, set()
        self.backwards += 1
        if (count := self.backwards - self._last_step_at) >= self._next_look and not self.in_update:
            self._next_look = 2 * count
            self._weights = [*self._weights[-3:], self._look_at_weights()]
            seen = [value_of(one) for one in self._weights if is_known(one)]
            if len(seen) >= 3 and seen[-3] != seen[-2] != seen[-1]:  # one change may be a checkpoint being loaded
                self.stream.give_notice(_UNSEEN.format(count=count))

    def _look_at_weights(self) -> Soon[list[bytes]]:
        model, captures = self._model(), list(self.captures)
        parameters = [p for capture in captures for p in capture.parameters.tensors]
        parameters = parameters if captures or model is None else list(model.parameters())
        trained = [p for p in parameters if p.requires_grad and not torch.nn.parameter.is_lazy(p)]
        looks = [with_values(look_at(p), p) for p in trained[:1] + trained[-1:]]
        return when_known(lambda *known: [look[2] for look in known], *looks)
