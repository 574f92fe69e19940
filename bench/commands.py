"""How long each command takes, and what 100,000 overrides cost."""

import json
import subprocess
import time

from bench.pairs import added_cells
from bench.rig import Rig, print_table, resident_mb
from bench.traffic import Traffic
from bench.versus import MANY
from harness.servers import RATEKEEPER

RULES = "domain: bench\nlimits: [{name: users, per: user, rate: 100/y}]"
OVERRIDES = 100_000


def seconds_of(*words: object) -> float:
    began = time.perf_counter()
    subprocess.run([RATEKEEPER, *map(str, words)], check=True, capture_output=True)
    return time.perf_counter() - began


def run(rig: Rig, rounds: int) -> None:
    rules, records = rig.folder / "commands.yaml", rig.folder / "overrides.jsonl"
    rules.write_text(RULES)
    override = {"domain": "bench", "rate": "100/y"}
    lines = (
        json.dumps({**override, "attributes": {"user": f"user-{n}"}}) for n in range(OVERRIDES)
    )
    records.write_text("\n".join(lines))
    rig.redis.flushall()
    with rig.ours(RULES) as server:
        assert server.service
        admin = f"--admin {server.service.admin}"
        small = {
            "--help": "--help",
            "validate": f"validate {rules}",
            "explain": f"explain {rules} bench user=1",
            **{name: f"{name} bench user=1 {admin}" for name in ("check", "inspect", "reset")},
            "override set": f"override set bench user=1 --exempt {admin}",
            "doctor": f"doctor {admin}",
        }
        rows = [
            [f"`{name}`", f"{min(seconds_of(*words.split()) for _ in range(rounds)):.2f}"]
            for name, words in small.items()
        ]
        for words in f"import {records}", "export", "list":
            seconds = seconds_of("override", *f"{words} {admin}".split())
            rows.append([f"`override {words.split()[0]}`, {OVERRIDES:,}", f"{seconds:.2f}"])
    began = time.perf_counter()
    with rig.ours(RULES) as loaded, rig.ours(RULES, f"{rig.redis_url}/1") as plain:
        rows.append(
            ["`serve` twice, once with those overrides", f"{time.perf_counter() - began:.2f}"]
        )
        print_table("Commands, from start to end", ["command", "seconds"], rows)

        rig.keep_data = True
        # Each round has callers that are new to the servers, but have overrides.
        size = OVERRIDES // (10 * rounds)
        batches = [list(range(size * turn, size * (turn + 1))) for turn in range(10 * rounds)]
        runs = [
            [Traffic(each, 1, 100).measure(rig, s, MANY).server_us for s in (plain, loaded)]
            for each in batches
        ]
        rig.keep_data = False
        memory = f"{resident_mb(plain):.0f}, {resident_mb(loaded):.0f}"
    header = ["no overrides", f"{OVERRIDES:,}", "added (quartiles)", "MB"]
    row = [*added_cells(*zip(*runs, strict=True)), memory]
    print_table("Server CPU for each decision, in µs", header, [row])
