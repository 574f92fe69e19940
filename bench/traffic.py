"""ShouldRateLimit traffic, and the check of every reply to it."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from random import Random

from bench.load import Run, Shape, drive
from bench.rig import Figures, Rig, Server
from ratekeeper.shared.wire import field
from ratekeeper.v1.envoy_pb2 import RateLimitRequest, RateLimitResponse

PATH = "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit"
KEYS = (b"user", b"remote_address", b"api_key")


@dataclass
class Traffic:
    """Calls whose descriptors each have their own limit of `limit`, which must not refill."""

    callers: list[int]
    descriptors: int
    limit: int
    domain: bytes = b"bench"
    alongside: tuple[tuple[bytes, bytes], ...] = ()  # more entries in the first descriptor
    first_key: bytes = KEYS[0]

    def __post_init__(self) -> None:
        self.most_admitted = self.limit
        self.excess = 0  # the most that a server without counts has admitted past the limit
        encoded = {caller: self._encode(caller) for caller in set(self.callers)}
        self.messages = [encoded[caller] for caller in self.callers]

    def _encode(self, caller: int) -> bytes:
        request = RateLimitRequest(domain=self.domain)
        values = (
            b"user-%d" % caller,
            b"10.%d.%d.%d" % tuple(caller.to_bytes(3)),
            b"%032x" % (caller * 0x9E3779B97F4A7C15),
        )
        for key, value in zip((self.first_key, *KEYS[1 : self.descriptors]), values, strict=False):
            request.descriptors.add().entries.add(key=key, value=value)
        for key, value in self.alongside:
            request.descriptors[0].entries.add(key=key, value=value)
        return request.SerializeToString()

    def measure(self, rig: Rig, server: Server, shape: Shape) -> Figures:
        messages = self.messages
        if not server.is_exact:
            # Limitador's limits name descriptors by position, so each length has its own domain.
            old, new = (field(1, self.domain + end) for end in (b"", b"-%d" % self.descriptors))
            messages = [new + each.removeprefix(old) for each in messages]
        figures, run = rig.measure(server, lambda: drive(server.port, PATH, shape, messages))
        self._check(server, run) if server.is_exact else self._check_verdicts(server, run)
        return figures

    def _check_verdicts(self, server: Server, run: Run) -> None:
        """Limitador reads and then writes, so calls in flight together can pass its limit."""
        codes = Counter(RateLimitResponse.FromString(r or b"").overall_code for r in run.replies)
        due = sum(min(calls, self.limit) for calls in Counter(self.callers).values())
        self.excess = max(self.excess, codes[RateLimitResponse.OK] - due)
        if codes[RateLimitResponse.UNKNOWN] or codes[RateLimitResponse.OK] < due:
            raise AssertionError(f"{server.name} gave a wrong reply, or none")

    def _check(self, server: Server, run: Run) -> None:
        """Each counter must have given each count exactly once, and then refused."""
        seen = defaultdict(list)
        for caller, encoded in zip(self.callers, run.replies, strict=True):
            reply = RateLimitResponse.FromString(encoded or b"")
            codes = [status.code for status in reply.statuses]
            if len(codes) != self.descriptors or reply.overall_code != max(codes):
                raise AssertionError(f"{server.name} gave a wrong reply, or none: {reply}")
            for index, status in enumerate(reply.statuses):
                seen[caller, index].append(
                    status.limit_remaining if status.code == reply.OK else -1
                )
        for counter, counts in seen.items():
            expected = [
                self.limit - 1 - call if call < self.most_admitted else -1
                for call in range(len(counts))
            ]
            if sorted(counts, reverse=True) != expected:
                raise AssertionError(f"{server.name} miscounted {counter}")


_random = Random(0)


def callers(calls: int, distinct: int) -> list[int]:
    """Return each of some callers in turn, shuffled. Another call of this has other callers."""
    chosen = _random.sample(range(1 << 24), distinct)
    order = [chosen[call % distinct] for call in range(calls)]
    _random.shuffle(order)
    return order
