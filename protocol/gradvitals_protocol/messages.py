"""The messages. docs/protocol.md gives the rules for their order.

Fields travel by position and a message's tag is its place in `MESSAGES`, so add to the end of either, with a default.
Any other change needs a new `codec.VERSION`.
"""

import itertools
from dataclasses import dataclass, field
from enum import StrEnum
from typing import get_args

from gradvitals_protocol.audit import RuntimeAudit
from gradvitals_protocol.incidents import Incident

# In `Step.states`. A value of 0 or more is the code of a gradient's float format.
MISSING = -1  # trainable, with no gradient
UNOBSERVED = -2  # there is a gradient, but it could not be read
EXCLUDED = -3  # frozen, or not given at this step


@dataclass(slots=True)
class Hello:
    """Opens a connection. A stream is one agent's life, over any number of connections."""

    run: str
    stream: str
    started_at_s: float
    rank: int
    world_size: int
    host: str
    library_version: str
    acked: int
    code: str | None = None  # a digest of the training script
    framework: str | None = None  # its name and version
    never_pages: bool = False  # for its silence: a person sits at it, or another stream speaks for its process


@dataclass(frozen=True, slots=True)
class Placement:
    """Which part of a parameter a rank holds. Ranks with the same name and `shard` hold replicas; shards add up."""

    shard: int = 0
    shards: int = 1  # 0 if the split was made by hand: then any rank may hold a shard
    group: int | None = None  # the lowest of the ranks that the framework keeps equal to this one, if it does
    term: int = 0
    terms: int = 1  # above 1, the shard's gradient is a sum over that many ranks that is still to be made


PLAIN = Placement()


@dataclass(slots=True, eq=False)
class Outline:
    """The modules whose outputs have been seen, in the order that they first finished. The model's own name is ""."""

    modules: list[str]
    functions: list[str | None]  # of each module: tanh, sigmoid, softmax, relu or none
    users: list[int]  # of each parameter: the first module to use it, or -1 if its place in the order is unknown


@dataclass(slots=True, weakref_slot=True, eq=False)
class Layout:
    """Names the parameters of the steps that follow on this connection. Shape and dtype are None until first seen."""

    names: list[str]
    shapes: list[str | None]
    dtypes: list[str | None]
    placements: list[Placement]
    whole: bool = False  # every rank of the run has these same parameters
    model: str | None = None  # in words that two ranks with the same model share
    outline: Outline | None = None

    def kinds_of_placement(self) -> tuple[list[Placement], list[int]]:
        """The distinct placements, which are the rows of a thin step, and each parameter's place among them."""
        kinds: dict[Placement, int] = {}
        numbers: list[int] = []
        for place, same in itertools.groupby(self.placements):
            numbers += [kinds.setdefault(place, len(kinds))] * len(list(same))
        return list(kinds), numbers


class Clue(StrEnum):
    INPUT = "input"  # the model's own input was bad
    WEIGHTS = "weights"
    OVERFLOW = "overflow"  # of float16
    ATTENTION = "attention"
    LOSS = "loss"  # it began after the last module


@dataclass(slots=True)
class Origin:
    """Where a step's first non-finite value was made: between two modules if `before` is set, or else in `where`."""

    phase: str
    where: str | None = None
    after: str | None = None
    before: str | None = None
    clue: Clue | None = None
    operation: str | None = None  # in words, from a trace
    includes_before: bool = False  # that module's input was not read, so it may have made the value itself


@dataclass(slots=True)
class Facts:
    """What is known of a step beside its gradients."""

    step: int
    loss: float | None = None
    loss_scale: float | None = None
    scaled: bool = False  # the gradients are still multiplied by `loss_scale`
    skipped: bool = False
    clipped: bool = False
    edited: bool = False  # the gradients were changed between backward and their reading
    forward_finite: bool | None = None
    batch: str | None = None
    learning_rate: float | None = None
    clip_factor: float | None = None  # the one number that clipping multiplied the whole gradient by
    repaired: bool = False  # the loop removed the non-finite values before the update
    unobserved_because: str | None = None
    lap: int = 0  # how often the stream's step number has gone back
    repeat: int = 0  # how often it has stayed the same since it last changed
    stale: bool = False  # backward added to gradients that an earlier step had left
    discarded: int = 0  # backwards whose gradients were cleared before this step
    origin: Origin | None = None
    has_rival: bool = False  # another loss also had a backward during this step, as in a GAN
    time_s: float | None = None  # when it ended, by the agent's clock
    overhead_s: float = 0.0  # that the loop has spent in the agent's calls since the process's last step
    is_rough: bool = False  # a large gradient with any non-finite value is counted as having no other

    @property
    def is_applied(self) -> bool:
        return not (self.skipped or self.repaired)


@dataclass(slots=True)
class Sample:
    """What is read only on some steps."""

    modules: list[int] = field(default_factory=list)  # in the outline
    activations: bytes = b""  # little-endian float64: the fields of an `Activation` for each of those
    unseen_because: str | None = None  # why some outputs could not be read
    updated: list[int] = field(default_factory=list)  # positions in the layout
    update_norms: list[float] = field(default_factory=list)  # over a sample of each one's values
    weight_norms: list[float] = field(default_factory=list)  # over the same values
    stuck: list[int] = field(default_factory=list)  # they get gradients, and have not moved since the last sample
    stuck_because: str | None = None
    untied: list[str] = field(default_factory=list)  # two names that shared a parameter at the last sample
    epsilon: float | None = None  # the optimizer's


@dataclass(slots=True)
class Evidence:
    """What one rank of several adds, to be compared with its peers'."""

    own_norms: list[float] = field(default_factory=list)  # of its gradient before each of the step's reductions
    own_group: int = 0  # the lowest rank that took part in them
    weighed: list[int] = field(default_factory=list)  # the positions whose turn it is to have their weights compared
    weights: bytes = b""  # a table of those weights
    terms: list[bytes] = field(default_factory=list)  # for each placement with `terms`: its float64 values, or none


@dataclass(slots=True)
class Histogram:
    """Of a sample of one gradient's values that are finite and not zero. A bin ends at 2 to its exponent."""

    position: int  # in the layout
    exponents: list[int]
    negative: list[int]
    positive: list[int]


@dataclass(slots=True)
class Step:
    """With a `table` it is a summary. With `lengths` it is raw, and chunks follow."""

    sequence: int
    facts: Facts
    states: bytes  # int8, one for each parameter of the layout
    table: bytes | None  # little-endian float64, 8 for each parameter
    lengths: bytes | None  # little-endian int64, one for each parameter
    evidence: Evidence | None = None
    sample: Sample | None = None
    histogram: Histogram | None = None
    is_thin: bool = False  # the outbox was full, and the table has only a row for each kind of placement


@dataclass(slots=True)
class Chunk:
    data: bytes


@dataclass(slots=True)
class Preview:
    """A non-finite step, sent ahead of those that wait before it. It is sent again in its turn."""

    layout: Layout
    step: Step


@dataclass(slots=True)
class Pulse:
    """Sent after each second with nothing else to send."""

    idle_s: float  # since the process last took a step, ran a module or sat in a debugger
    place: str | None = None  # what its training thread is running, once it has been idle for a while
    is_held_up: bool = False  # steps wait for room in the window


class Ending(StrEnum):
    CLEAN = "clean"
    INTERRUPTED = "interrupted"
    CRASHED = "crashed"


@dataclass(slots=True)
class Query:
    """Asks for a verdict once this stream's steps have merged, or after `wait_s`."""

    number: int
    last_sequence: int
    wait_s: float
    closing: bool
    ending: Ending = Ending.CLEAN
    cause: str | None = None  # of a crash: the exception's type and place


@dataclass(slots=True)
class Welcome:
    url: str


@dataclass(slots=True)
class Ack:
    """Every step up to `sequence` is in the store, or counted there as lost."""

    sequence: int
    merged: int = 0  # likewise, in the collector's memory
    seen: int = 0  # the last that has been checked for NaN
    window_bytes: int = 2**40  # of steps beyond `merged`, after which the agent waits


@dataclass(slots=True)
class Alert:
    incident: Incident
    number: int = 0  # the same when an incident is corrected or sent again
    is_earlier: bool = False  # it belongs to an attempt before this one
    is_copy: bool = False  # for the rank that it names; the lowest rank is told too


@dataclass(slots=True)
class Verdict:
    number: int
    audit: RuntimeAudit
    incidents: list[Incident]
    earlier: int = 0  # how many of them, from the first, belong to attempts before this one


@dataclass(slots=True)
class Restart:
    """The collector does not know this connection: open a new one."""


@dataclass(slots=True)
class Refusal:
    reason: str
    final: bool = False  # asking again will not help


@dataclass(slots=True)
class Notice:
    """The agent knows that it is missing steps. Sent once a connection, until steps are seen again."""

    step: int
    text: str


@dataclass(slots=True)
class HistogramRequest:
    """For the stream's next step."""

    parameter: str


@dataclass(slots=True)
class Urgent:
    """Ends a frame that holds a non-finite step, which lets it pass other peers' frames before it is decoded."""


Message = (
    Hello | Layout | Step | Chunk | Query | Welcome | Ack | Alert | Verdict | Restart | Refusal | Notice | Pulse
    | Preview | HistogramRequest | Urgent
)  # fmt: skip
MESSAGES = get_args(Message)
