"""The headline case: rules as people write them, asked as our Envoy example asks."""

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from random import Random

from bench.load import Shape, drive
from bench.rig import Figures, Rig, Server, median_of, print_table, resident_mb
from bench.traffic import PATH
from bench.versus import LONE, MANY, WIDE, limitador_limit, tuned_peers
from ratekeeper.shared.wire import field
from ratekeeper.v1.envoy_pb2 import RateLimitResponse

POPULATION = 100_000
PER_ADDRESS = 1000

# The periods are long, so that nothing refills and every verdict can be checked.
RULES = f"""
domain: shop
limits:
  - {{name: login, when: {{method: POST, path: /login}}, per: client_ip, rate: 5/m}}
  - {{name: signup, when: {{method: POST, path: /signup}}, per: client_ip, rate: 3/h}}
  - {{name: search, when: {{path: /search}}, per: client_ip, rate: 30/m}}
  - {{name: uploads, when: {{method: PUT, path: /files/*}}, per: "header:X-Api-Key", rate: 10/m}}
  - {{name: exports, when: {{path: /export}}, concurrency: 2}}
  - {{name: admin, when: {{host: admin.shop.test}}, per: client_ip, rate: 60/m}}
  - {{name: address, per: client_ip, rate: {PER_ADDRESS}/y}}
  - {{name: key, when: {{path: /api/*}}, per: "header:X-Api-Key", rate: 2000/y}}
  - {{name: global, rate: 10000000/y}}
"""
PEER_RULES = f"""
domain: shop
descriptors:
  - {{key: remote_address, rate_limit: {{unit: year, requests_per_unit: {PER_ADDRESS}}}}}
  - {{key: api_key, rate_limit: {{unit: year, requests_per_unit: 2000}}}}
  - {{key: generic_key, value: all, rate_limit: {{unit: year, requests_per_unit: 10000000}}}}
"""
LIMITADOR_RULES = json.dumps(
    [
        limitador_limit("shop", PER_ADDRESS, "descriptors[0]['remote_address']"),
        limitador_limit("shop", 2000, "descriptors[1]['api_key']"),
        limitador_limit("shop", 10_000_000),
    ]
)
_ZIPF = list(accumulate(1 / rank for rank in range(1, POPULATION + 1)))
_random = Random(0)


def api_key(caller: int, length: int = 32) -> bytes:
    return (b"%x" % (caller * 0x9E3779B97F4A7C15)).rjust(length, b"k")


def _request(entries: dict[bytes, bytes]) -> bytes:
    """Encode a request that has one descriptor for each entry."""
    descriptors = (field(1, field(1, key) + field(2, value)) for key, value in entries.items())
    return field(1, b"shop") + b"".join(field(2, each) for each in descriptors)


@dataclass
class Visits:
    """Some requests, by their callers. No two have the same path."""

    callers: list[int]
    key_bytes: int = 32

    @classmethod
    def zipf(cls, calls: int) -> Visits:
        return cls(_random.choices(range(POPULATION), cum_weights=_ZIPF, k=calls))

    @classmethod
    def all_new(cls, calls: int, key_bytes: int = 32) -> Visits:
        return cls(_random.sample(range(POPULATION, 1 << 24), calls), key_bytes)

    @cached_property
    def attributes(self) -> list[dict[bytes, bytes]]:
        return [
            {
                b"remote_address": b"10.%d.%d.%d" % tuple(caller.to_bytes(3)),
                b"method": _random.choice([b"GET", b"GET", b"GET", b"POST"]),
                b"host": b"shop.test",
                b"path": b"/api/items/%d%b"
                % (_random.getrandbits(40), _random.choice([b"", b"?page=2"])),
                b"header:x-api-key": api_key(caller, self.key_bytes),
            }
            for caller in self.callers
        ]

    @property
    def due(self) -> int:
        """The number of requests that must pass."""
        return sum(min(count, PER_ADDRESS) for count in Counter(self.callers).values())

    def messages(self, server: Server) -> list[bytes]:
        if server.service:
            return list(map(_request, self.attributes))
        return [
            _request(
                {
                    b"remote_address": each[b"remote_address"],
                    b"api_key": each[b"header:x-api-key"],
                    b"generic_key": b"all",
                }
            )
            for each in self.attributes
        ]

    def measure(
        self, rig: Rig, server: Server, shape: Shape, parents: Sequence[bytes] = ()
    ) -> Figures:
        load = partial(drive, server.port, PATH, shape, self.messages(server), parents)
        figures, run = rig.measure(server, load)
        codes = Counter(RateLimitResponse.FromString(r or b"").overall_code for r in run.replies)
        verdicts = codes[RateLimitResponse.OK], codes[RateLimitResponse.OVER_LIMIT]
        passed = self.due if server.is_exact else max(self.due, verdicts[0])
        if verdicts != (passed, len(self.callers) - passed):
            raise AssertionError(f"{server.name} miscounted: {codes}, where {self.due} should pass")
        return figures


def _cost(figures: Figures, shape: Shape) -> float:
    return figures.median_us if shape is LONE else figures.total_us


def run(
    rig: Rig,
    peer: Path | None,
    limitador: Path | None,
    earlier: str | None,
    calls: int,
    rounds: int,
) -> None:
    cases = [
        ("Zipf", MANY, partial(Visits.zipf, calls)),
        ("Zipf", WIDE, partial(Visits.zipf, calls // 2)),
        ("Zipf", LONE, partial(Visits.zipf, calls // 20)),
        ("every one new", MANY, partial(Visits.all_new, calls)),
        ("new, with keys of 1 KB", MANY, partial(Visits.all_new, calls // 2, 1000)),
    ]
    rows = []
    with ExitStack() as stack:
        ours = [
            stack.enter_context(rig.ours(RULES, commit=each))
            for each in ("", earlier)
            if each is not None
        ]
        tuned = tuned_peers(rig, stack, peer, PEER_RULES)
        others = (
            [stack.enter_context(rig.limitador(limitador, LIMITADOR_RULES))] if limitador else []
        )
        for name, shape, make in cases:
            trial = make()
            for server in ours + others:  # This warms them up.
                trial.measure(rig, server, shape)
            trial = Visits(trial.callers[: len(trial.callers) // 5], trial.key_bytes)
            best = sorted(tuned, key=lambda each: _cost(trial.measure(rig, each, shape), shape))[:1]
            # The servers take turns, so that a noisy moment hits all. Each round has new requests.
            runs = [
                [visits.measure(rig, server, shape) for server in ours + best + others]
                for visits in (make() for _ in range(rounds))
            ]
            figures = [median_of(list(each)) for each in zip(*runs, strict=True)]
            cells = [
                f"{each.median_us:.0f}" if shape is LONE else each.cost_cell for each in figures
            ]
            for position, each in enumerate(figures[1:], 1):
                cells[position] += f" ({_cost(each, shape) / _cost(figures[0], shape):.2f}x)"
            rows.append([name, shape.name, *cells, f"{resident_mb(ours[0]):.0f}"])
        header = [
            "callers",
            "connections x calls",
            *(each.name for each in ours + tuned[:1] + others),
            "our MB",
        ]
    print_table(
        "Server + Redis CPU for each decision, or a lone call's median, in µs", header, rows
    )
