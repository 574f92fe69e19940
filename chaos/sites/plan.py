"""The site's rules, and the records that its visitors and its application keep."""

from dataclasses import dataclass
from typing import Final

DOMAIN: Final = "shop"  # The gateway examples ask for this one.
QUOTA: Final = 3
SLOTS: Final = 3
BUDGET: Final = 1_000_000
ESTIMATE, TRUE_COST = 1, 4
DENIED_ADDRESS: Final = "127.0.0.2"

# Each kind of visit has a path, and a limit, of its own name.
LIMITS: Final = {
    "browse": "rate: 1000000/s",
    "quota": f"rate: {QUOTA}/y",
    "login": f"rate: {QUOTA}/y, on_failure: deny",
    # The bucket refills quickly, so only the ban can keep a user out.
    "guess": "rate: 5/s, burst: 1, block_for: 1h",
    "export": f"concurrency: {SLOTS}, lease: 10m",
    "generate": f"rate: {BUDGET}/y, algorithm: sliding_window",
    # A client must send every refusal that counts, so its cache cannot absorb a flood of these.
    "spent": "rate: 1/y, count_denied: true",
}
RULES: Final = f"domain: {DOMAIN}\naccess: [{{deny: {DENIED_ADDRESS}}}]\nlimits:\n" + "".join(
    f'  - {{name: {kind}, when: {{path: /{kind}}}, per: "query:user", {settings}}}\n'
    for kind, settings in LIMITS.items()
)
KINDS: Final = (*LIMITS, "denied")


def target(kind: str, user: str) -> str:
    return f"/{kind}?user={user}"


@dataclass(frozen=True, slots=True)
class Visit:
    """One request, as its sender saw it. Times are on the monotonic clock."""

    id: str
    kind: str
    user: str
    sent: float
    ended: float
    status: int  # This is 0 if no reply came.


@dataclass(frozen=True, slots=True)
class Arrival:
    """One request that reached the application."""

    id: str  # The requests of a flood have none.
    came: float
    left: float
    is_degraded: bool = False  # Only a client tells its application this.
