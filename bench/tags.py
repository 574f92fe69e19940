"""What the number of hash tags costs on three shards: more tags mean thinner script calls."""

from collections import defaultdict
from itertools import count

from redis import Redis
from redis.crc import key_slot

from bench.rig import Rig, cpu_seconds, print_table
from harness.topologies import local_cluster
from ratekeeper_server.charges import TAKE, by_column
from ratekeeper_server.model import UNITS_US, Algorithm, Limit
from ratekeeper_server.store.keys import Keys
from ratekeeper_server.store.script import SOURCE, PlainRequest, Script

DECISIONS = 51_200
LIMIT = Limit(
    counter=b"", algorithm=Algorithm.token_bucket, size=100, count=100, period_us=UNITS_US["day"]
)


def _spread_tags(number: int) -> list[bytes]:
    tags = (b"%d" % each for each in count())
    return [next(t for t in tags if key_slot(t) * number // 16384 == n) for n in range(number)]


def _redis_us(nodes: list[Redis], tags: list[bytes], waiting: int) -> float:
    script = Script(Keys(tags=tags))
    pids = [node.info()["process_id"] for node in nodes]
    for node in nodes:
        node.flushall()
        node.script_load(SOURCE)
    before = sum(map(cpu_seconds, pids))
    for start in range(0, DECISIONS, waiting):
        by_slot = defaultdict(list)
        for caller in range(start, start + waiting):
            request = PlainRequest(by_column([(LIMIT, b"%d" % caller, 1, TAKE)]))
            by_slot[key_slot(script.command([request])[3])].append(request)
        pipelines = [node.pipeline(transaction=False) for node in nodes]
        for slot, batch in by_slot.items():
            shard = ((slot + 1) * len(nodes) - 1) // 16384
            pipelines[shard].execute_command(*script.command(batch))
        for pipeline in pipelines:
            pipeline.execute()
    return (sum(map(cpu_seconds, pids)) - before) / DECISIONS * 1e6


def run(rig: Rig) -> None:
    with local_cluster(rig.folder) as urls:
        shards = [Redis.from_url(url) for url in urls]
        layouts = [("single Redis", [rig.redis], 1)]
        layouts += [(f"3 shards, {tags} tags", shards, tags) for tags in (16, 32, 64)]
        rows = [
            [name, *(f"{_redis_us(nodes, _spread_tags(tags), n):.1f}" for n in (64, 256))]
            for name, nodes, tags in layouts
        ]
    print_table("Redis CPU for each decision, in µs", ["layout", "64 waiting", "256 waiting"], rows)
