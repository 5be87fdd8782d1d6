"""Reads which part of a parameter this rank holds from DTensor, DDP and FSDP1. Nothing here communicates."""

import functools
from typing import Any, NamedTuple

import torch.distributed as dist

from gradvitals.pytorch import internals
from gradvitals_protocol.messages import PLAIN, Placement


class Spread(NamedTuple):
    placement: Placement
    ranks: int  # that hold a part of the parameter, as far as the framework says


UNDECLARED = Spread(PLAIN, 1)


def lowest_rank(process_group: Any) -> int:
    return min(dist.get_process_group_ranks(process_group))


def of_ddp(ddp: Any) -> Spread:
    if not internals.keeps_replicas_equal(ddp):
        return UNDECLARED
    return Spread(Placement(group=lowest_rank(ddp.process_group)), ddp.process_group.size())


def of_fsdp1(wrapper: Any) -> Spread:
    sharding, replicating = internals.fsdp1_groups(wrapper)
    shard, shards = (0, 1) if sharding is None else (sharding.rank(), sharding.size())
    group, replicas = (None, 1) if replicating is None else (lowest_rank(replicating), replicating.size())
    return Spread(Placement(shard, shards, group), shards * replicas)


class MeshReader:
    """Remembers what it has worked out: a model's many DTensors share a few meshes and placements."""

    def __init__(self) -> None:
        self.spread = functools.cache(_spread_on)
        self.lowest_rank = functools.cache(lambda mesh: int(mesh.mesh.min()))


def _spread_on(mesh: Any, placements: tuple[Any, ...]) -> Spread | None:
    """None where this rank is not in the mesh."""
    if (coordinate := mesh.get_coordinate()) is None:
        return None
    shard, shards, term, terms = 0, 1, 0, 1
    replicas: list[int | slice] = []  # an index into the mesh
    for placement, size, at in zip(placements, mesh.shape, coordinate, strict=True):
        if placement.is_partial():
            term, terms = term * size + at, terms * size
        elif not placement.is_replicate():
            shard, shards = shard * size + at, shards * size
        replicas.append(slice(None) if placement.is_partial() or placement.is_replicate() else at)
    group = mesh.mesh[tuple(replicas)]
    return Spread(Placement(shard, shards, int(group.min()) if group.numel() > 1 else None, term, terms), mesh.size())


def weight_of_term(gradient: Any) -> float | None:
    """What this rank's values are multiplied by in a Partial gradient's sum. None if it is no sum."""
    weight = 1.0
    for placement, size in zip(gradient.placements, gradient.device_mesh.shape, strict=True):
        if placement.is_partial():
            if type(placement).__name__ != "Partial" or placement.reduce_op not in ("sum", "avg"):
                return None
            weight /= size if placement.reduce_op == "avg" else 1
    return weight
