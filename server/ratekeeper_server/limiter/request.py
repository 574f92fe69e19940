"""What a front end gives the limiter."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Final, NamedTuple, Protocol

from ratekeeper_server.charges import Charges
from ratekeeper_server.limiter.verdict import Verdict
from ratekeeper_server.model import SECOND_US, Costs, Limit
from ratekeeper_server.rules.matching.matcher import Decoder, DescriptorRule


class Replier(Protocol):
    """Takes a request's answer back to its caller. It gets one `reply` or one `fail`."""

    def reply(self, verdict: Verdict) -> bool:
        """Send the verdict, and return whether the caller was still there."""

    def fail(self, reason: str) -> None:
        """Say that there is no verdict. The request may or may not have been counted."""

    def if_unheard(self, undo: Callable[[], object]) -> None:
        """After `reply`, call `undo` if it turns out that the caller had left."""


class Origin(Protocol):
    """Where a request came from. Only a traced service asks, so the answer may take time."""

    @property
    def traceparent(self) -> bytes:
        """The caller's span as W3C Trace Context writes it, unchecked. It is empty if unknown."""


class StatedOrigin(NamedTuple):
    """The origin of a request that names its span itself."""

    traceparent: bytes


_NO_ORIGIN: Final = StatedOrigin(b"")


@dataclass(frozen=True, slots=True, kw_only=True)
class Abilities:
    """What one kind of caller can do, and so how its requests are treated."""

    name: str = ""  # A notice about its set-up calls it this. Without a name, it causes none.
    can_release: bool = True  # If it cannot, it only looks at concurrency limits.
    can_report: bool = True  # It can say how the response turned out.
    lease_us: int = 600 * SECOND_US  # This is long, because a gateway cannot renew a lease.
    can_wait: bool = False  # It waits for its turn itself. For the others, the reply is delayed.
    keeps_order: bool = True  # Its attributes can be read as a descriptor's entries.
    needs_domain: bool = True  # If it does not, a request for an unknown domain passes.


@dataclass(slots=True, kw_only=True)
class Options:
    """What few requests ask for."""

    is_look: bool = False  # It spends nothing, not even a limit's fixed cost.
    is_strict: bool = False  # Its caller would rather have no verdict than a degraded one.
    costs: Costs = field(default_factory=dict)  # These stand beside the request's plain cost.
    inline_limit: Limit | None = None  # This takes the place of the domain's rules.
    together: Sequence[tuple[Limit, Sequence[Hashable]]] = ()  # Each limit has its attributes.
    earlier: Sequence[Request] = ()  # The same request has passed these checks.
    max_delay_us: float = inf  # A caller that can wait for its turn will wait this long.
    restated: bytes | None = None  # If it wants a receipt, that must carry these bytes.
    stub: bytes = b""  # The limiter sets this start of the receipt.


class Request:
    """One request to be decided."""

    __slots__ = (
        "abilities",
        "charges",
        "cost",
        "decode",
        "domain",
        "options",
        "origin",
        "parts",
        "replier",
        "rules",
        "timeout",
    )

    # `Limiter.match` sets these two.
    charges: Charges
    rules: Sequence[DescriptorRule] | None

    def __init__(
        self,
        abilities: Abilities,
        replier: Replier,
        domain: bytes,
        parts: Sequence[Hashable],
        decode: Decoder | None = None,
        cost: int = 1,
        timeout: float = inf,
        origin: Origin = _NO_ORIGIN,
    ) -> None:
        """The parts are attributes or, with a decoder for them, descriptors."""
        self.abilities = abilities
        self.replier = replier
        self.domain = domain
        self.parts = parts
        self.decode = decode
        self.cost = cost
        self.timeout = timeout
        self.origin = origin
        self.options: Options | None = None
