"""What `attach` uses for an engine, in place of its own parameters, capture and wrapped functions."""

from typing import Any

from gradvitals.integrations.deepspeed import support
from gradvitals.integrations.deepspeed.capture import EngineCapture
from gradvitals.integrations.deepspeed.parameters import EngineParameters
from gradvitals.integrations.deepspeed.shards import Stage2, Stage3
from gradvitals.pytorch.parameters import Parameters
from gradvitals.pytorch.patches import Wrap, around
from gradvitals.pytorch.watch import Watch
from gradvitals.settings import Settings
from gradvitals.stream import Stream


class Engine:
    """Raises for an engine that cannot be read."""

    def __init__(self, engine: Any, optimizer: object, *, numbers_steps: bool) -> None:
        self._engine, self._shards, self._numbers_steps = engine, support.shards_of(engine, optimizer), numbers_steps
        self.model, self.optimizer = engine.module, engine.basic_optimizer
        self.targets = self._targets()

    def parameters(self, settings: Settings) -> Parameters:
        return EngineParameters(self.model, self._shards, settings)

    def capture(self, watch: Watch, stream: Stream, parameters: Any, optimizer: object, step: int) -> EngineCapture:
        return EngineCapture(watch, stream, parameters, self._engine, None if self._numbers_steps else step)

    def _targets(self) -> dict[tuple[Any, str], Wrap]:
        shards, engine, optimizer = self._shards, type(self._engine), type(self._engine.optimizer)
        wanted = {
            (engine, "_backward_prologue"): around("in_engine_backward", None),
            (engine, "_take_model_step"): around("before_engine_step", "after_engine_step"),
        }
        if isinstance(shards, Stage2):
            wanted[optimizer, "_update_scale"] = around("before_zero_update", None)
        if self._engine.dp_world_size > 1:
            if isinstance(shards, Stage3):  # its buckets are filled on another stream
                wanted[optimizer, "_add_grad_to_ipg_bucket"] = around("before_zero_bucket", None, told=2)
            elif isinstance(shards, Stage2):
                wanted[optimizer, "reduce_ipg_grads"] = around("before_engine_reduction", None)
            else:
                wanted[engine, "buffered_allreduce_fallback"] = around("before_engine_reduction", None)
        for owner, name in wanted:
            support.require(owner, name)
        return wanted
