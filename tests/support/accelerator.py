"""The devices that tests run on: a real GPU, or the CPU passed off as one.

The stand-in tells gradvitals that no tensor is in host memory, so every step goes the way that it would on a GPU.
Its events end as late as a device's could: when the loop reads a value, or when the queue is full.
"""

import os
import sys
import types
from contextlib import contextmanager, nullcontext

import pytest
import torch

from gradvitals_kernels import later
from gradvitals_kernels.devices import ports, scans

DEVICES = ["simulated", pytest.param("portable", marks=pytest.mark.gpu), pytest.param("triton", marks=pytest.mark.gpu)]
READS = ["item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__index__", "__array__", "__dlpack__"]


def is_ours(frame):
    return frame.f_globals.get("__name__", "").startswith("gradvitals")


class Simulated(nullcontext):
    """Also its own one stream."""

    device = torch.device("cpu")

    def __init__(self, depth=60):
        super().__init__()
        self.depth, self.recorded, self.ended = depth, 0, 0
        self.has_hung, self.fault = False, None
        self.waits, self.on_host = [], set()  # where gradvitals read a value; addresses that are not on the device

    def synchronize(self):
        self.ended = self.ended if self.has_hung else self.recorded

    def record_event(self):
        self.recorded += 1
        self.ended = self.ended if self.has_hung else max(self.ended, self.recorded - self.depth)
        return types.SimpleNamespace(query=lambda number=self.recorded: self._has_ended(number))

    def _has_ended(self, number):
        if self.fault:
            raise RuntimeError(self.fault)
        return number <= self.ended

    def install(self, patch):
        def is_cpu(tensor):
            if is_ours(sys._getframe(1)):
                return bool(self.on_host) and tensor.data_ptr() in self.on_host
            return torch._C.TensorBase.is_cpu.__get__(tensor)

        def is_in_host_memory(tensor, frame):
            is_mesh = frame.f_globals["__name__"].endswith("placements")
            return is_mesh or hasattr(tensor, "is_simulated_pin") or tensor.data_ptr() in self.on_host

        def watched(original):
            def read(tensor, *args, **kwargs):
                if not is_ours(frame := sys._getframe(1)):
                    self.synchronize()
                elif not is_in_host_memory(tensor, frame):
                    self.waits.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
                return original(tensor, *args, **kwargs)

            return read

        def pinned(size):
            buffer = torch.full([size], 0xFF, dtype=torch.uint8)
            buffer.is_simulated_pin = True
            return buffer

        def sleep(seconds):
            self.synchronize()
            real_time.sleep(seconds)

        real_time = later.time
        patch.setattr(torch.Tensor, "is_cpu", property(is_cpu), raising=False)
        for name in READS:
            patch.setattr(torch.Tensor, name, watched(getattr(torch.Tensor, name)))
        patch.setattr(ports, "current_stream", lambda device: self)
        patch.setattr(ports, "_pinned", pinned)
        patch.setattr(later, "time", types.SimpleNamespace(monotonic=real_time.monotonic, sleep=sleep))


@contextmanager
def using(name):
    """Tensors are made on that device. Gives something that can `synchronize`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scans, "_fused", {})
        if name == "simulated":
            (device := Simulated()).install(patch)
            if os.environ.get("TRITON_INTERPRET") == "1":
                patch.setenv("GRADVITALS_DEVICE_KERNEL", "triton")
            try:
                yield device
            finally:
                device.has_hung = False
                device.synchronize()
                later.collect()
        else:
            patch.setenv("GRADVITALS_DEVICE_KERNEL", name)
            with torch.device("cuda"):
                assert torch.ones(1).is_cuda
                yield torch.cuda
            assert name == "portable" or None not in scans._fused.values()
