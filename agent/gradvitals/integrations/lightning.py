"""`GradvitalsCallback` for Lightning, as `lightning.pytorch` or as `pytorch_lightning`."""

from types import ModuleType
from typing import TYPE_CHECKING, Any

from gradvitals.integrations.versions import require


def _packages() -> list[ModuleType]:
    packages, errors = [], []
    for name in ("lightning.pytorch", "pytorch_lightning"):
        try:
            packages.append(require(name, oldest=(2, 6), below=3))
        except ImportError as error:
            errors.append(error)
    if not packages:  # a release that is too old says more than a package that is missing
        raise min(errors, key=lambda error: isinstance(error, ModuleNotFoundError))
    return packages


_PACKAGES = _packages()
_CHECKPOINTS = tuple(package.callbacks.ModelCheckpoint for package in _PACKAGES)
if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:  # the two packages have the same classes, and each accepts only its own
    Callback = type("Callback", tuple(package.Callback for package in _PACKAGES), {})

from gradvitals.integrations.callback import Attaching  # noqa: E402
from gradvitals.integrations.trainers import is_lightning_tuning, lightning_step  # noqa: E402


class GradvitalsCallback(Attaching, Callback):
    """Watches each `fit()`. With `stop_on`, it ends the run, and `ModelCheckpoint` saves and removes nothing more.

    Lightning calls its checkpoint callbacks after all others, so each check here comes before their save.
    """

    _checked_step = 0
    _overridden: tuple[tuple[object, str, object], ...] = ()  # with the values to put back

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._restore()
        self._begin(trainer.strategy.model, list(trainer.optimizers), lightning_step(trainer))
        self._checked_step = trainer.global_step

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """A tuner saves the weights, and then sets all callbacks aside until it has put those back."""
        if is_lightning_tuning():
            self._end()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._optimizer != (optimizers := list(trainer.optimizers)):  # after a tuner, or if they were set up again
            self._begin(trainer.strategy.model, optimizers, lightning_step(trainer), carries_on=True)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._may_stop and (step := trainer.global_step) != self._checked_step:
            self._checked_step = step
            if self._should_stop(before_save=any(_may_save_at(step, one) for one in trainer.checkpoint_callbacks)):
                self._stop(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._should_stop(before_save=True):
            self._stop(trainer)

    on_validation_end = on_train_epoch_end

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._end_on_every_rank():
            self._stop(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        # The other ranks may be anywhere, so there is no all-reduce.
        if self._may_stop and self.monitor is not None and self.monitor.stopper.own_cause(wait=True):
            self._stop(trainer)
        self._end()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._restore()

    def _stop(self, trainer: Any) -> None:
        trainer.should_stop, self._may_stop = True, False
        self._override(trainer.fit_loop, min_epochs=0)
        self._override(trainer.fit_loop.epoch_loop, min_steps=None)
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, _CHECKPOINTS):
                self._override(callback, save_top_k=0, save_last=False, save_on_exception=False)

    def _override(self, owner: object, **values: object) -> None:
        for name, value in values.items():
            self._overridden += ((owner, name, getattr(owner, name)),)
            setattr(owner, name, value)

    def _restore(self) -> None:
        overridden, self._overridden = self._overridden, ()
        for owner, name, value in overridden:
            setattr(owner, name, value)


def _may_save_at(step: int, checkpoint: object) -> bool:
    """A wrong yes only waits for the device, so that is the answer where the schedule cannot be read."""
    every = getattr(checkpoint, "_every_n_train_steps", 1)
    return getattr(checkpoint, "_train_time_interval", None) is not None or (every > 0 and step % every == 0)
