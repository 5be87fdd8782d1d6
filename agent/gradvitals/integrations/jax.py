"""Lets `Agent.publish` take a pytree. It is loaded only where the program has imported JAX."""

import functools
from collections.abc import Mapping
from typing import Any

import jax

from gradvitals_kernels.arrays import is_on_jax_devices
from gradvitals_kernels.jax_arrays import is_split


def by_path(tree: Any) -> Any:
    """The leaves under names such as `layers.0.kernel`. A flat mapping stays as it is, with None for a missing one."""
    if isinstance(tree, Mapping) and all(value is None or _is_array(value) for value in tree.values()):
        return tree
    leaves, structure = jax.tree.flatten(tree, _is_list_of_numbers)
    if len(leaves) == 1 and leaves[0] is tree:  # no tree, and so no names
        return tree
    named = zip(_names(structure), leaves, strict=True)
    return {name: leaf for name, leaf in named if getattr(leaf, "dtype", None) != jax.dtypes.float0}


def split_between_ranks(gradients: Mapping[Any, Any]) -> frozenset[Any]:
    return frozenset(key for key, array in gradients.items() if is_on_jax_devices(array) and is_split(array))


def _is_array(value: object) -> bool:
    return hasattr(value, "__array__") or hasattr(value, "__dlpack__") or _is_list_of_numbers(value)


def _is_list_of_numbers(value: object) -> bool:
    return type(value) is list and bool(value) and isinstance(value[0], int | float)


@functools.lru_cache(maxsize=16)
def _names(structure: Any) -> list[str]:
    numbered = jax.tree.leaves_with_path(structure.unflatten(range(structure.num_leaves)))
    names = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in numbered]
    return names if len(set(names)) == len(names) else [jax.tree_util.keystr(path) for path, _ in numbered]
