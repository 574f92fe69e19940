"""Runs the benchmarks, on Linux. docs/performance.md explains the method."""

import platform
import tempfile
from pathlib import Path

import click

from bench import (
    accounts,
    algorithms,
    behind_envoy,
    client,
    cluster,
    commands,
    gateways,
    interfaces,
    large_rules,
    memory,
    middleware,
    overload,
    realistic,
    replay,
    shapes,
    standby,
    tags,
    tracing,
    versus,
)
from bench.rig import Rig
from harness.servers import local_redis

PARTS = (
    *("realistic", "interfaces", "versus", "algorithms", "large-rules", "client", "gateways"),
    *("shapes", "behind-envoy", "middleware", "commands", "accounts"),
    *("cluster", "overload", "memory", "tags"),
    *("replay", "tracing", "standby"),
)
BINARY = click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path)


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("--peer", type=BINARY, help="The binary of envoyproxy/ratelimit.")
@click.option("--limitador", type=BINARY, help="The binary of Limitador.")
@click.option("--earlier", metavar="COMMIT", help="An earlier Ratekeeper to compare with.")
@click.option("--plot", type=click.Path(path_type=Path), help="Where to draw the comparison.")
@click.option("--calls", type=click.IntRange(1000, 2_000_000), default=100_000, help="In each run.")
@click.option("--rounds", type=click.IntRange(1, 20), default=3, help="The median is shown.")
def main(
    parts: tuple[str, ...],
    peer: Path | None,
    limitador: Path | None,
    earlier: str | None,
    plot: Path | None,
    calls: int,
    rounds: int,
) -> None:
    with tempfile.TemporaryDirectory() as folder, local_redis(Path(folder)) as url:
        rig = Rig(Path(folder), url)
        info = rig.redis.info()
        redis = (
            f"Valkey {info['valkey_version']}"
            if "valkey_version" in info
            else f"Redis {info['redis_version']}"
        )
        print(f"Python {platform.python_version()}, {redis}, {platform.machine()}")
        runs = {
            "realistic": lambda: realistic.run(rig, peer, limitador, earlier, calls, rounds),
            "interfaces": lambda: interfaces.run(rig, earlier, calls, rounds),
            "versus": lambda: versus.run(rig, peer, limitador, calls, rounds, plot),
            "algorithms": lambda: algorithms.run(rig, calls, rounds),
            "large-rules": lambda: large_rules.run(rig, calls, rounds),
            "client": lambda: client.run(rig, calls, rounds),
            "gateways": lambda: gateways.run(rig, calls, rounds),
            "cluster": lambda: cluster.run(rig, calls, rounds),
            "overload": lambda: overload.run(rig, calls),
            "shapes": lambda: shapes.run(rig, peer, calls, rounds),
            "behind-envoy": lambda: behind_envoy.run(rig, peer, calls, rounds),
            "middleware": lambda: middleware.run(rig, calls, rounds),
            "commands": lambda: commands.run(rig, rounds),
            "accounts": lambda: accounts.run(rig, peer, calls, rounds),
            "memory": lambda: memory.run(rig),
            "tags": lambda: tags.run(rig),
            "replay": lambda: replay.run(rig),
            "tracing": lambda: tracing.run(rig, earlier, calls, rounds),
            "standby": lambda: standby.run(rig, earlier, calls, rounds),
        }
        for part in parts or PARTS:
            runs[part]()


main()
