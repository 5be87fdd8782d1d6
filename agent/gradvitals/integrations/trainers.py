"""What the callbacks and `gradvitals.run` need to know of a trainer, with no import of its framework."""

import traceback
from typing import Any

# The modules and the method in whose frame each trainer is `self` while it trains.
HUGGING_FACE = ("transformers.trainer",), "train"
LIGHTNING = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer"), "_run_stage"
# An engine's constructor takes a step on zeros, to make its optimizer's state.
NEW_ENGINE = ("deepspeed.runtime.engine",), "__init__"
_TUNERS = {"_lr_find", "_scale_batch_size"}


def running(kind: tuple[tuple[str, ...], str]) -> Any:
    """The trainer that has led to this call, or None. Hugging Face's does not show itself to its callbacks."""
    modules, method = kind
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == method and frame.f_globals.get("__name__") in modules:
            return frame.f_locals.get("self")
    return None


def is_lightning_tuning() -> bool:
    """Its tuners take steps that they then undo, and the search for a learning rate is meant to diverge."""
    return any(
        frame.f_code.co_name in _TUNERS and "lightning" in frame.f_globals.get("__name__", "")
        for frame, _ in traceback.walk_stack(None)
    )


def lightning_step(trainer: Any) -> int:
    """Its `global_step` adds up the steps of all the optimizers."""
    return int(trainer.global_step) // max(len(trainer.optimizers), 1)


def step_of_running_trainer() -> int | None:
    if (trainer := running(HUGGING_FACE)) is not None:
        return int(trainer.state.global_step)
    return None if (trainer := running(LIGHTNING)) is None else lightning_step(trainer)
