"""Where each of DeepSpeed's optimizers keeps this rank's part of a parameter's gradient and of its master weights.

DeepSpeed replaces those tensors as it goes, and frees them to save memory, so they are looked up at each use.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch.distributed as dist


class Shard(NamedTuple):
    parameter: Any
    group: int  # the optimizer's parameter group
    flat: int  # which of the optimizer's flat tensors has it
    place: int  # among the parameters that this rank has in that one
    span: slice  # of this rank's part of that one


class Shards:
    """With no wrapper around the optimizer, as in float32 at stage 0, every rank has the whole of `.grad`."""

    needs = "param_groups"  # the attributes of the optimizer that are used
    is_split = False

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    def find(self) -> Iterator[Shard]:
        return _end_to_end([group["params"] for group in self.optimizer.param_groups])

    def gradients(self, shards: list[Shard]) -> list[Any]:
        return [shard.parameter.grad for shard in shards]

    def weights(self, shard: Shard) -> Any:
        return shard.parameter

    def unreduced(self) -> list[Any]:
        """This rank's own gradients, when the next thing to happen is their reduction."""
        return [parameter.grad for group in self.optimizer.param_groups for parameter in group["params"]]

    def scales(self) -> tuple[float, float]:
        """What backward multiplies the loss by, and what the update divides the gradient by."""
        return 1.0, 1.0


class Unfused(Shards):
    """Stage 0 in 16 bits. The engine does not scale the loss for this wrapper, which unscales all the same."""

    needs = "fp16_groups fp32_groups loss_scale_config"

    def find(self) -> Iterator[Shard]:
        return _end_to_end(self.optimizer.fp16_groups)

    def weights(self, shard: Shard) -> Any:
        return self.optimizer.fp32_groups[shard.flat][shard.place]

    def unreduced(self) -> list[Any]:
        return [parameter.grad for group in self.optimizer.fp16_groups for parameter in group]

    def scales(self) -> tuple[float, float]:
        return 1.0, self.optimizer.loss_scale_config.cur_scale


class Fused(Unfused):
    needs = "fp16_groups fp32_groups_flat loss_scale_config"

    def weights(self, shard: Shard) -> Any:
        return self.optimizer.fp32_groups_flat[shard.flat].detach()[shard.span]


class Bf16(Shards):
    """Stage 1 with float32 accumulation. Every rank has the whole gradient, and reads the part that it updates."""

    needs = "bf16_groups fp32_groups_flat_partition fp32_groups_gradient_flat_partition fp32_groups_gradients_flat"
    is_split = True

    def find(self) -> Iterator[Shard]:
        for shard in _end_to_end(self.optimizer.bf16_groups):
            size = self.optimizer.fp32_groups_flat_partition[shard.flat].numel()
            start, stop = (min(max(at - size * dist.get_rank(), 0), size) for at in (shard.span.start, shard.span.stop))
            yield shard._replace(span=slice(start, stop))

    def gradients(self, shards: list[Shard]) -> list[Any]:
        return [self.optimizer.fp32_groups_gradient_flat_partition[shard.flat][shard.span] for shard in shards]

    def weights(self, shard: Shard) -> Any:
        return self.optimizer.fp32_groups_flat_partition[shard.flat].detach()[shard.span]

    def unreduced(self) -> list[Any]:
        return list(self.optimizer.fp32_groups_gradients_flat)


class Stage2(Shards):
    """Stages 1 and 2 cut each group's flat tensor in equal parts, so a rank has nothing of most parameters."""

    needs = (
        "averaged_gradients bit16_groups cpu_offload get_param_id grad_partition_insertion_offset grad_start_offset "
        "ipg_buckets loss_scale params_in_partition partition_size single_partition_of_fp32_groups"
    )
    is_split = True

    def find(self) -> Iterator[Shard]:
        optimizer, rank = self.optimizer, dist.get_rank()
        for flat, group in enumerate(optimizer.bit16_groups):
            places = {id(parameter): place for place, parameter in enumerate(optimizer.params_in_partition[flat])}
            for parameter in group:
                start = stop = 0
                if id(parameter) in places:
                    key = optimizer.get_param_id(parameter)
                    start = int(optimizer.grad_partition_insertion_offset[flat][rank][key])
                    left = parameter.numel() - optimizer.grad_start_offset[flat][rank][key]
                    stop = int(min(start + left, optimizer.partition_size[flat]))
                yield Shard(parameter, flat, flat, places.get(id(parameter), 0), slice(start, stop))

    def gradients(self, shards: list[Shard]) -> list[Any]:
        optimizer = self.optimizer
        if optimizer.cpu_offload:
            return [optimizer.single_partition_of_fp32_groups[shard.flat].grad[shard.span] for shard in shards]
        pieces, nothing = {}, {}
        for flat, padded in optimizer.averaged_gradients.items():
            pieces[flat] = [piece for piece in padded if not getattr(piece, "_zero_padding", False)]
            nothing[flat] = padded[0].new_empty(0)
        return [pieces[s.flat][s.place] if s.span.stop > s.span.start else nothing[s.flat] for s in shards]

    def weights(self, shard: Shard) -> Any:
        return self.optimizer.single_partition_of_fp32_groups[shard.flat].detach()[shard.span]

    def unreduced(self) -> list[Any]:
        return [gradient for bucket in self.optimizer.ipg_buckets.values() for gradient in bucket.grads]

    def scales(self) -> tuple[float, float]:
        return self.optimizer.loss_scale, self.optimizer.loss_scale


class Stage3(Stage2):
    """Each parameter is padded and cut in equal parts."""

    needs = (
        "averaged_gradients fp16_groups fp32_partitioned_groups_flat loss_scale offload_optimizer sub_group_to_group_id"
    )

    def find(self) -> Iterator[Shard]:
        for flat, group in enumerate(self.optimizer.fp16_groups):
            start = 0
            for place, parameter in enumerate(group):
                size = parameter.partition_numel()
                span = slice(start, start + min(max(parameter.ds_numel - size * dist.get_rank(), 0), size))
                yield Shard(parameter, self.optimizer.sub_group_to_group_id[flat], flat, place, span)
                start += size

    def gradients(self, shards: list[Shard]) -> list[Any]:
        optimizer = self.optimizer
        if optimizer.offload_optimizer:
            return [optimizer.fp32_partitioned_groups_flat[shard.flat].grad[shard.span] for shard in shards]
        return [optimizer.averaged_gradients[s.flat][s.place][: s.span.stop - s.span.start] for s in shards]

    def weights(self, shard: Shard) -> Any:
        return self.optimizer.fp32_partitioned_groups_flat[shard.flat].detach()[shard.span]


def _end_to_end(groups: list[list[Any]]) -> Iterator[Shard]:
    for flat, group in enumerate(groups):
        start = 0
        for place, parameter in enumerate(group):
            yield Shard(parameter, flat, flat, place, slice(start, start + parameter.numel()))
            start += parameter.numel()
