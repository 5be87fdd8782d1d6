"""Single numbers from the loop, such as its loss. One that is on a device is copied off it, and known later."""

import math
from dataclasses import dataclass
from typing import Any

from gradvitals.log import Once
from gradvitals_kernels.arrays import as_numpy, flatten_tensor, is_on_jax_devices, is_torch_tensor
from gradvitals_kernels.interrupts import reraise_if_signalled
from gradvitals_kernels.later import Soon, when_known
from gradvitals_kernels.summary import load_devices, load_jax_arrays
from gradvitals_protocol.text import clean_name

Number = Soon[float | None]


def read_number(name: str, value: Any, once: Once | None = None) -> Number:
    """None for what is not one number. That is logged, given `once`."""
    try:
        if isinstance(value, int | float):
            return float(value)
        if not is_torch_tensor(value):
            return load_jax_arrays().send_number(value) if is_on_jax_devices(value) else float(as_numpy(value).item())
        if hasattr(type(value), "placements"):
            raise TypeError("it is spread over ranks")
        if value.is_cpu:
            return float(value.item())
        if (values := flatten_tensor(value)[0]).numel() != 1:
            raise ValueError(f"it has {values.numel()} elements")
        return load_devices().ports.send_number(values)  # type: ignore[no-any-return]
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        reraise_if_signalled(error)
        if once is not None:
            once.warn(name, f"cannot record {name} as one number: {error}")
        return None


@dataclass(slots=True)
class Note:
    """What the user says of a step. A bad value is logged and left out."""

    loss: Number = None
    loss_scale: Number = None
    batch: Soon[str | None] = None

    def add(self, loss: Any, loss_scale: Any, batch: object, once: Once) -> None:
        if loss is not None:
            self.loss = read_number("loss", loss, once)
        if loss_scale is not None:
            self.loss_scale = when_known(_checked_scale, read_number("loss_scale", loss_scale, once), once)
        if hasattr(batch, "shape") and not isinstance(batch, str):
            self.batch = when_known(_batch_name, read_number("batch", batch, once))
        elif batch is not None:
            self.batch = clean_name(str(batch))


def _checked_scale(scale: float | None, once: Once) -> float | None:
    if scale is None or 0 < scale < math.inf:
        return scale
    once.warn("scale", f"loss_scale must be positive and finite, got {scale}")
    return None


def _batch_name(number: float | None) -> str | None:
    return None if number is None else str(number).removesuffix(".0")
