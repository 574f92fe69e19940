"""The time and memory of `ratekeeper replay`, over a million lines."""

import json
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from random import Random

import psutil

from bench.rig import Rig, print_table
from harness.servers import RATEKEEPER

LINES = 1_000_000
_START = datetime(2026, 1, 5, tzinfo=UTC)
_GAP = timedelta(milliseconds=3.6)  # so the log covers an hour
_AGENT = "Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0"

_ONE = "[{name: client, per: client_ip, rate: %s}]"
_THREE = """
  - {name: client, per: client_ip, rate: 60/m}
  - {name: api, when: {path: /api/*}, per: client_ip, rate: 20/10s, algorithm: sliding_log}
  - {name: site, rate: 250/s, algorithm: sliding_window}
"""


def _combined(at: datetime, client: str, path: str) -> str:
    return f'{client} - - [{at:%d/%b/%Y:%T} +0000] "GET {path} HTTP/1.1" 200 612 "-" "{_AGENT}"'


def _envoy(at: datetime, client: str, path: str) -> str:
    return (
        f'[{at.isoformat(timespec="milliseconds")}] "GET {path} HTTP/1.1" 200 - 0 612 12 10'
        f' "{client}" "{_AGENT}" "cc21d9b0-cf5c-432b-8c7e" "shop.test" "10.0.2.1:80"'
    )


def _json(at: datetime, client: str, path: str) -> str:
    fields = {"remote_addr": client, "request_method": "GET", "request_uri": path, "status": 200}
    return json.dumps({"time": at.isoformat(), **fields, "http_user_agent": _AGENT})


def _write(path: Path, line: Callable[[datetime, str, str], str], all_new: bool) -> None:
    random = Random(0)
    with path.open("w") as file:
        for number in range(LINES):
            caller = number if all_new else int(10_000 * random.random() ** 4)
            client = f"11.{caller >> 16}.{caller >> 8 & 255}.{caller & 255}"
            page = f"/{'api' if number % 2 else 'shop'}/items/{number % 977}"
            print(line(_START + number * _GAP, client, page), file=file)


def _measure(rules: Path, log: Path) -> list[str]:
    command: list[str | Path] = [RATEKEEPER, "replay", rules, "--log", log, "--json"]
    began, ours, redis = time.perf_counter(), 0, 0
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        process.cpu_affinity([])  # all cores; it would inherit the rig's one
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                ours = max(ours, process.memory_info().rss)
                children = process.children(recursive=True)
                redis = max([redis, *(child.memory_info().rss for child in children)])
            time.sleep(0.1)
        seconds = time.perf_counter() - began
        report = json.load(process.stdout)
    if report["requests"] != LINES:
        raise AssertionError(f"replayed {report['requests']} of {LINES} lines")
    return [f"{report['refused']:,}", f"{seconds:.1f}", f"{ours / 1e6:.0f}", f"{redis / 1e6:.0f}"]


def run(rig: Rig) -> None:
    rules, log = rig.folder / "replay.yaml", rig.folder / "replay.log"
    rows = []
    for name, line, all_new, limits in [
        ("combined, 10,000 callers, 60/m", _combined, False, _ONE % "60/m"),
        ("Envoy (ms), 10,000 callers, three limits", _envoy, False, _THREE),
        ("JSON (µs), every caller new, 60/m", _json, True, _ONE % "60/m"),
        ("combined, every caller new, 10/d", _combined, True, _ONE % "10/d"),
    ]:
        rules.write_text(f"domain: bench\nlimits: {limits}")
        _write(log, line, all_new)
        rows.append([name, *_measure(rules, log)])
    log.unlink()
    header = ["log and rules", "refused", "seconds", "peak MB, command", "peak MB, Redis"]
    print_table(f"Replay of {LINES:,} lines", header, rows)
