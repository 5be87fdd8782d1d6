"""One look at a step's gradients, safe from whatever the loop does to them next."""

from dataclasses import dataclass

from gradvitals_kernels import Summaries
from gradvitals_kernels.formats import INFS, NANS
from gradvitals_kernels.packing import Packed


@dataclass(slots=True)
class Reading:
    states: bytes  # as in the protocol's `Step`
    content: Packed | Summaries

    @property
    def size_bytes(self) -> int:
        content = self.content
        return len(content.data) + 32 * len(self.states) if isinstance(content, Packed) else 65 * len(self.states)

    def summaries(self) -> Summaries:
        return self.content.summarize() if isinstance(self.content, Packed) else self.content

    def is_finite(self) -> bool:
        return not self.summaries().table[:, [NANS, INFS]].any()
