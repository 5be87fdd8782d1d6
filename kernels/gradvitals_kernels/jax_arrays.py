"""Reads JAX arrays where they lie, and never waits for them. Importing this module imports JAX.

Each shard is read by itself on its own device. A reduction over the whole array would add a collective.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradvitals_kernels import later
from gradvitals_kernels.formats import scaling_for
from gradvitals_kernels.later import DeviceError, Later, Soon
from gradvitals_kernels.summary import Summaries, summaries_from_sums

_WITH_FLOAT64 = ("cpu", "gpu")


def is_split(array: Any) -> bool:
    """Whether other processes hold parts of it. Then `scan` reads only the first replica of each part."""
    return not (array.is_fully_addressable or array.is_fully_replicated)


def scan(arrays: Mapping[int, Any], size: int) -> Soon[Summaries]:
    """`size` rows, of which those at these positions are not empty."""
    held: defaultdict[Any, list[tuple[int, Any]]] = defaultdict(list)
    for position, array in arrays.items():
        shards = array.addressable_shards
        for shard in shards[:1] if array.is_fully_replicated else [one for one in shards if one.replica_id == 0]:
            if shard.data.size:
                held[shard.device].append((position, shard.data))
    tables = []
    for device, parts in held.items():
        with jax.set_mesh(None), jax.enable_x64(device.platform in _WITH_FLOAT64):  # both for this thread alone
            tables.append(later.when_known(_side_by_side, *map(send, _tables([part for _, part in parts]))))
    pieces = [(position, part.size * (1 + (part.dtype.kind == "c"))) for one in held.values() for position, part in one]
    owners, counts = np.array(pieces, np.int64).reshape(-1, 2).T.copy()
    return later.when_known(summaries_from_sums, owners, counts, size, *tables)


def send(array: Any) -> Later[Any]:
    """An array of our own, which the loop cannot donate."""
    with jax.transfer_guard("allow"):
        array.copy_to_host_async()

    def has_ended() -> bool:
        try:
            return bool(array.is_ready())
        except RuntimeError:
            return True

    def values() -> Any:
        try:
            return jax.device_get(array)
        except RuntimeError as error:
            raise DeviceError(later.cause_of(error)) from None

    later.expect(has_ended)
    return Later(values)


def send_number(array: Any) -> Soon[float]:
    if array.size != 1:
        raise ValueError(f"it has {array.size} elements")
    with jax.set_mesh(None):
        return later.when_known(lambda values: float(values.item()), send(jnp.copy(array.addressable_data(0))))


def _side_by_side(*columns: Any) -> Any:
    return np.concatenate(columns, axis=1, dtype=np.float64)


@jax.jit
def _tables(arrays: list[Any]) -> list[Any]:
    """One call for all, since the runtime makes a caller wait once a few dozen are queued."""
    return list(map(jnp.stack, zip(*map(_sums, arrays), strict=True)))


@jax.jit
def _sums(array: Any) -> Any:
    """The columns that `formats` names, with the counts apart: float32 would round them. XLA makes no copy."""
    values = jnp.stack([array.real, array.imag]) if jnp.iscomplexobj(array) else array
    is_finite, wide = jnp.isfinite(values), values.astype(float)
    zeros, nans, finite = (jnp.sum(flags, dtype=int) for flags in (values == 0, jnp.isnan(values), is_finite))
    abs_max, scale = jnp.max(jnp.abs(wide), where=is_finite, initial=0), jnp.ones((), float)
    if float(jnp.finfo(values.dtype).max) > math.sqrt(jnp.finfo(wide.dtype).max):
        limit, factor = scaling_for(float(jnp.finfo(wide.dtype).max))
        scale = jnp.where(abs_max > limit, 1 / factor, jnp.where(abs_max < 1 / limit, factor, scale))
    shift = jnp.sum(wide * scale, where=is_finite) / finite
    centred = jnp.where(is_finite, wide * scale - shift, 0)
    counts = zeros, values.size - zeros - nans, finite - zeros
    return jnp.stack([centred.sum(), jnp.square(centred).sum(), shift, scale, abs_max]), jnp.stack(counts)
