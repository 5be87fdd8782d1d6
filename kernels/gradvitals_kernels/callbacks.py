"""The callback interface for a hand-written training loop."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(kw_only=True)
class TrainingState:
    """What the loop knows. `gradients` holds arrays, by name or in a list; None is a missing gradient."""

    epoch: int = 0
    batch: int = 0
    gradients: Mapping[str, Any] | Sequence[Any] = field(default_factory=dict)
    batch_loss: float | None = None
    train_loss: float | None = None
    val_loss: float | None = None
    learning_rate: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)


class Callback:
    """Override the events that you need; the others do nothing."""

    def on_train_begin(self, state: TrainingState) -> None: ...

    def on_train_end(self, state: TrainingState) -> None: ...

    def on_epoch_begin(self, epoch: int, state: TrainingState) -> None: ...

    def on_epoch_end(self, epoch: int, state: TrainingState) -> None: ...

    def on_batch_begin(self, batch: int, state: TrainingState) -> None: ...

    def on_batch_end(self, batch: int, state: TrainingState) -> None: ...

    def on_validation_end(self, state: TrainingState) -> None: ...

    def should_stop(self) -> bool:
        return False


class CallbackList(Callback):
    """Passes each event to its callbacks in order, and stops when any of them wants to."""

    def __init__(self, callbacks: Iterable[Callback] = ()) -> None:
        self._callbacks: list[Callback] = []
        for callback in callbacks:
            self.add(callback)

    def add(self, callback: Callback) -> None:
        if not isinstance(callback, Callback):
            raise TypeError(f"expected a Callback, got {callback!r}")
        self._callbacks.append(callback)

    def __iter__(self) -> Iterator[Callback]:
        return iter(self._callbacks)

    def __len__(self) -> int:
        return len(self._callbacks)

    def on_train_begin(self, state: TrainingState) -> None:
        for callback in self:
            callback.on_train_begin(state)

    def on_train_end(self, state: TrainingState) -> None:
        for callback in self:
            callback.on_train_end(state)

    def on_epoch_begin(self, epoch: int, state: TrainingState) -> None:
        for callback in self:
            callback.on_epoch_begin(epoch, state)

    def on_epoch_end(self, epoch: int, state: TrainingState) -> None:
        for callback in self:
            callback.on_epoch_end(epoch, state)

    def on_batch_begin(self, batch: int, state: TrainingState) -> None:
        for callback in self:
            callback.on_batch_begin(batch, state)

    def on_batch_end(self, batch: int, state: TrainingState) -> None:
        for callback in self:
            callback.on_batch_end(batch, state)

    def on_validation_end(self, state: TrainingState) -> None:
        for callback in self:
            callback.on_validation_end(state)

    def should_stop(self) -> bool:
        return any(callback.should_stop() for callback in self)
