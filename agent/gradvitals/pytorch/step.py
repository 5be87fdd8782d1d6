"""What was seen of one step. On a device the figures come later, so `reporter` draws the conclusions."""

import math
from dataclasses import dataclass, field

from gradvitals.notes import Number
from gradvitals.pytorch.clips import Clip
from gradvitals.pytorch.edits import Shot
from gradvitals.pytorch.losses import Loss
from gradvitals.pytorch.probe import Glance
from gradvitals_kernels.later import Soon, known_or
from gradvitals_protocol.messages import Evidence, Facts


@dataclass(slots=True)
class Step:
    """What has been seen since the last step was committed, or its gradients were cleared."""

    facts: Facts
    loss: Loss = field(default_factory=Loss)
    loss_scale: Number = None
    found_inf: Number = None  # by the scaler, for a fused optimizer that skips by itself
    learning_rate: Number = None
    backwards: int = 0  # from the first that reached these gradients
    glance: Glance | None = None  # the gradients as backward, the scaler or a clip left them
    far_glance: Soon[Glance] | None = None  # the same with its values, if they are on a device
    versions: int | None = None  # of all the gradients, as a clip left them
    early: Shot | None = None  # at the end of the last backward
    late: Shot | None = None  # at the clip or the step
    applied: Shot | None = None  # at the step, if they have changed since the clip
    applied_looks_bad: Soon[bool] = True  # by the probe, on a device
    clips: list[Clip] = field(default_factory=list)  # since the last backward
    overtaken_clips: list[Clip] = field(default_factory=list)  # the last few before it
    evidence: Soon[Evidence] | None = None
    awaits_reduction: bool = False  # the last backward has returned, and the loop has yet to finalize it
    reduced: bool = False  # by a framework, in the last backward
    stale: Soon[bool] = False
    probe_was_bad: Soon[bool] = False  # at the end of the last backward
    edited: Soon[bool] = False
    replaced: bool = False
    unscaled: bool = False
    orphans_are_stale: bool = False  # nothing has cleared their gradients
    is_spent: bool = False  # these gradients were already reported, as a skipped step

    @property
    def looks_bad(self) -> bool:
        """As far as is known. A loop that acts on a NaN has waited for the device, and then it is known here too."""
        return known_or(self.probe_was_bad, False) or not math.isfinite(self.loss.value(None) or 0)
