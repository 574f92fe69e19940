"""The memory of a worker, and of a key in Redis."""

import time

from bench.algorithms import RULES, SETTINGS
from bench.load import drive
from bench.rig import Rig, print_table, resident_mb
from bench.traffic import PATH, Traffic
from bench.versus import MANY

STEP = 100_000


def run(rig: Rig) -> None:
    with rig.ours(RULES) as server:
        rig.redis.flushall()
        rows = [["0", f"{resident_mb(server):.1f}"]]
        for start in range(0, 10 * STEP, STEP):
            traffic = Traffic(list(range(start, start + STEP)), 1, 100, b"token_bucket")
            drive(server.port, PATH, MANY, traffic.messages)
            if start in (0, 9 * STEP):
                rows.append([f"{rig.redis.dbsize():,}", f"{resident_mb(server):.1f}"])
        print_table("A worker's memory", ["distinct keys", "resident MB"], rows)

        rows = []
        for name in SETTINGS:
            rig.redis.flushall()
            before = rig.redis.info()["used_memory"]
            Traffic(list(range(STEP)), 1, 100, name.encode()).measure(rig, server, MANY)
            time.sleep(1)  # for Redis to finish growing its tables
            rows.append([name, f"{(rig.redis.info()['used_memory'] - before) / STEP:.0f}"])
        print_table(
            f"Redis memory, over {STEP:,} keys used once", ["algorithm", "bytes a key"], rows
        )
