"""The messages. docs/protocol.md gives the rules for their order.

Fields travel by position and a message's tag is its place in `MESSAGES`, so add to the end of either, with a default.
Any other change needs a new `codec.VERSION`.
"""

from dataclasses import dataclass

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


@dataclass(slots=True, eq=False)
class Layout:
    """Names the parameters of the steps that follow on this connection. Shape and dtype are None until first seen."""

    names: list[str]
    shapes: list[str | None]
    dtypes: list[str | None]
    sharded: list[bool]
    whole: bool = False  # every rank holds this same, complete gradient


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


@dataclass(slots=True)
class Step:
    """With a `table` it is a summary. With `lengths` it is raw, and chunks follow."""

    sequence: int
    facts: Facts
    states: bytes  # int8, one for each parameter of the layout
    table: bytes | None  # little-endian float64, 8 for each parameter
    lengths: bytes | None  # little-endian int64, one for each parameter


@dataclass(slots=True)
class Chunk:
    data: bytes


@dataclass(slots=True)
class Query:
    """Asks for a verdict once this stream's steps have merged, or after `wait_s`."""

    number: int
    last_sequence: int
    wait_s: float
    closing: bool


@dataclass(slots=True)
class Welcome:
    url: str


@dataclass(slots=True)
class Ack:
    """Every step up to this one has been applied, or counted as lost."""

    sequence: int


@dataclass(slots=True)
class Alert:
    incident: Incident


@dataclass(slots=True)
class Verdict:
    number: int
    audit: RuntimeAudit
    incidents: list[Incident]


@dataclass(slots=True)
class Restart:
    """The collector does not know this connection: open a new one."""


@dataclass(slots=True)
class Refusal:
    reason: str


MESSAGES = (Hello, Layout, Step, Chunk, Query, Welcome, Ack, Alert, Verdict, Restart, Refusal)
Message = Hello | Layout | Step | Chunk | Query | Welcome | Ack | Alert | Verdict | Restart | Refusal
