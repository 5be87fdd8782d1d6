"""`GradvitalsCallback` for Hugging Face's `Trainer`."""

from typing import Any

from gradvitals.integrations.versions import require

require("transformers", oldest=(4, 57), below=6)

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments  # noqa: E402

from gradvitals.integrations import trainers  # noqa: E402
from gradvitals.integrations.callback import Attaching  # noqa: E402


class GradvitalsCallback(Attaching, TrainerCallback):
    """Watches each `train()`. With `stop_on`, it ends the run and cancels the saves that would follow."""

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        trainer = trainers.running(trainers.HUGGING_FACE)
        self._begin(
            kwargs["model"] if trainer is None else trainer.model_wrapped, kwargs["optimizer"], state.global_step
        )
        if self._may_stop and trainer is not None:  # any callback may ask for a save, so this one needs the last word
            handler = trainer.callback_handler
            handler.callbacks = sorted(handler.callbacks, key=lambda callback: callback is self)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        # Under `save_strategy="best"`, it is the evaluation that asks for the save.
        if self._may_stop and self._should_stop(before_save=control.should_save or control.should_evaluate):
            control.should_training_stop = True
            control.should_save = control.should_evaluate = False

    on_epoch_end = on_step_end

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._end_on_every_rank()
