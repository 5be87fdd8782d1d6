"""Times each framework's callback against a plain `attach` in the same loop. Linux only.

The agent's cost is a step with `attach` less a bare step, as in `loops`. What the callback adds is far below the noise
of a framework's step, so it is timed alone: one step's events, sent through the framework's own dispatcher to
its callbacks, with ours and without it.
"""

import statistics
import tempfile
import time
from collections.abc import Callable

import lightning.pytorch as pl
import torch
import transformers
from lightning.pytorch.trainer.call import _call_callback_hooks

import gradvitals
from gradvitals.integrations import lightning as for_lightning
from gradvitals.integrations import transformers as for_transformers
from harness import interleave, medians, timed
from loops import WARM_UP_STEPS, added, background_cpu_s

MODELS = {"tiny Llama": (32, 2), "3M Llama": (256, 4)}  # width and layers
_STEPS, _REPLAYS = 40, 200
_TOKENS = torch.randint(256, (WARM_UP_STEPS + _STEPS, 8), generator=torch.Generator().manual_seed(0))


def llama(width: int, layers: int) -> torch.nn.Module:
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, num_attention_heads=2, **sizes))


class Turn:
    """One training run, which the framework's loop tells of its start and of each step's end."""

    def __init__(self, options: dict | None, probe: Callable[[], None] = lambda: None) -> None:
        self.options, self.probe, self.monitor, self.marks = options, probe, None, []

    def start(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.monitor = None if self.options is None else gradvitals.attach(model, optimizer, **self.options)

    def stepped(self, steps: int) -> None:
        if steps in (WARM_UP_STEPS, len(_TOKENS)):
            self.marks.append(time.perf_counter() + background_cpu_s())
        if steps == len(_TOKENS):
            self.probe()
            if self.monitor:
                self.monitor.close()

    @property
    def seconds(self) -> float:
        return (self.marks[1] - self.marks[0]) / _STEPS


class HuggingFace(transformers.TrainerCallback):
    callback = for_transformers.GradvitalsCallback

    def train(self, model: torch.nn.Module, turn: Turn, callbacks: list) -> None:
        self.turn, data = turn, [{"input_ids": row, "labels": row} for row in _TOKENS]
        quiet = {"save_strategy": "no", "logging_strategy": "no", "report_to": [], "disable_tqdm": True}
        with tempfile.TemporaryDirectory() as folder:
            arguments = transformers.TrainingArguments(
                folder, per_device_train_batch_size=1, num_train_epochs=1, use_cpu=True, **quiet
            )
            self.trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[*callbacks, self])
            self.trainer.remove_callback(transformers.PrinterCallback)
            self.trainer.train()

    def on_train_begin(self, args, state, control, model, optimizer, **kwargs) -> None:
        self.turn.start(model, optimizer)

    def on_step_end(self, args, state, control, **kwargs) -> None:
        self.turn.stepped(state.global_step)

    def replay(self, callbacks: list) -> None:
        trainer, handler = self.trainer, self.trainer.callback_handler
        kept, handler.callbacks = handler.callbacks, callbacks
        for _ in range(_REPLAYS):
            for event in ("on_step_begin", "on_pre_optimizer_step", "on_optimizer_step", "on_step_end"):
                handler.call_event(event, trainer.args, trainer.state, trainer.control)
        handler.callbacks = kept


class Module(pl.LightningModule):
    def __init__(self, model: torch.nn.Module, turn: Turn) -> None:
        super().__init__()
        self.model, self.turn = model, turn

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 5e-5, fused=True)

    def on_train_start(self) -> None:
        self.turn.start(self, self.trainer.optimizers[0])

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.model(batch, labels=batch).loss

    def on_train_batch_end(self, *_: object) -> None:
        self.turn.stepped(self.global_step)


class Lightning:
    callback = for_lightning.GradvitalsCallback

    def train(self, model: torch.nn.Module, turn: Turn, callbacks: list) -> None:
        self.trainer = pl.Trainer(max_epochs=1, accelerator="cpu", barebones=True, callbacks=callbacks)
        self.trainer.fit(Module(model, turn), torch.utils.data.DataLoader(_TOKENS))

    def replay(self, callbacks: list) -> None:
        events = {"train_batch_start": 2, "before_zero_grad": 1, "before_backward": 1, "after_backward": 0}
        events |= {"before_optimizer_step": 1, "train_batch_end": 3}
        calls = [(f"on_{event}", *[None] * count) for event, count in events.items()]
        progress = self.trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total
        kept, self.trainer.callbacks = self.trainer.callbacks, callbacks
        for _ in range(_REPLAYS):
            progress.completed += 1  # the callback acts only after a step
            for call in calls:
                _call_callback_hooks(self.trainer, *call)
        self.trainer.callbacks = kept


FRAMEWORKS = {"Trainer": HuggingFace, "Lightning": Lightning}


def costs(name: str, model: str, options: dict) -> tuple[float, float]:
    """Seconds a step: the agent's, and what the callback adds."""
    framework, alone = FRAMEWORKS[name](), []

    def time_alone(callback: object) -> None:
        cases = {"without": timed(lambda: framework.replay([])), "with": timed(lambda: framework.replay([callback]))}
        seconds = medians(cases, rounds=5)
        alone.append((seconds["with"] - seconds["without"]) / _REPLAYS)

    def contender(way: str) -> float:
        callbacks = [framework.callback(**options)] if way == "callback" else []
        turn = Turn(options if way == "attach" else None, lambda: list(map(time_alone, callbacks)))
        framework.train(llama(*MODELS[model]), turn, callbacks)
        return turn.seconds

    seconds = interleave({way: lambda way=way: contender(way) for way in ("bare", "attach", "callback")}, rounds=7)
    return added(seconds, "attach"), statistics.median(alone)
