"""An engine's parameters, under the module's names, with the gradients and weights that its optimizer holds."""

from typing import Any

import torch
import torch.distributed as dist

from gradvitals.integrations.deepspeed.shards import Shards
from gradvitals.pytorch.inventory import Inventory
from gradvitals.pytorch.parameters import Parameters
from gradvitals.pytorch.placements import UNDECLARED, Spread
from gradvitals.settings import Settings
from gradvitals_protocol.messages import Placement


class EngineParameters(Parameters):
    def __init__(self, model: torch.nn.Module, shards: Shards, settings: Settings) -> None:
        self.shards, self._shard_of = shards, {id(shard.parameter): shard for shard in shards.find()}
        self.is_readable = False  # the gradients are whole only for a moment, within the engine's step
        super().__init__(model, [], 0, settings)

    def weights_at(self, position: int) -> Any:
        """The master weights: a 16-bit copy may stand still while they move."""
        tensor = self.tensors[position]
        shard = self._shard_of.get(id(tensor))
        return getattr(tensor, "ds_tensor", tensor) if shard is None else self.shards.weights(shard)

    def positions_in_groups(self, numbers: list[int]) -> list[int]:
        return self.positions_of([shard.parameter for shard in self._shard_of.values() if shard.group in numbers])

    def _held_gradients(self) -> list[Any]:
        if not self.is_readable:
            return [None] * len(self.tensors)
        shards = [shard for tensor in self.tensors if (shard := self._shard_of.get(id(tensor))) is not None]
        held = {id(shard.parameter): one for shard, one in zip(shards, self.shards.gradients(shards), strict=True)}
        return [held.get(id(tensor), tensor.grad) if tensor.requires_grad else None for tensor in self.tensors]

    def _take_inventory(self, model: torch.nn.Module) -> Inventory:
        inventory, ranks = super()._take_inventory(model), dist.get_world_size()
        placement = Placement(dist.get_rank(), ranks) if self.shards.is_split else Placement(group=0)
        for item in inventory.items:
            item.spread = Spread(placement, ranks) if ranks > 1 else UNDECLARED
            item.shape = getattr(item.tensor, "ds_shape", None)
            item.optimizers = frozenset([0] if id(item.tensor) in self._shard_of else [])
        return inventory
