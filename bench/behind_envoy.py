"""The cost of a decision when the caller is a real Envoy, which h2load keeps busy."""

import re
import subprocess
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from bench.load import Run
from bench.rig import Rig, median_of, print_table
from bench.versus import TUNINGS
from harness.gateways import gateway
from harness.processes import find_program

# Every request is refused, so no backend takes CPU.
RULES = "domain: shop\ndescriptors: [{key: path, rate_limit: {unit: year, requests_per_unit: 0}}]"
_ONLY_PATH = (
    r"(?s)(      rate_limits:\n).*?( +- actions: [^\n]*:path[^\n]*\n).*?(?= +- name: \S+router)"
)


def _load(h2load: str, url: str, paths: Path, calls: int) -> Run:
    command = [h2load, "-n", str(calls), "-c", "1", "-m", "100", "-B", url, "-i", str(paths)]
    report = subprocess.run(command, capture_output=True, text=True).stdout
    if f" {calls} 4xx" not in report:
        raise AssertionError(f"not every request was refused:\n{report}")
    return Run([None] * calls, [0.0, 0.0], 1)


def run(rig: Rig, peer: Path | None, calls: int, rounds: int) -> None:
    envoy, h2load = find_program("envoy"), find_program("h2load")
    if not (envoy and h2load):
        return print("\nThe part behind-envoy needs h2load.")
    paths = rig.folder / "paths.txt"
    paths.write_text("".join(f"/{n}\n" for n in range(calls // 2)))
    with ExitStack() as stack:
        servers = [stack.enter_context(rig.ours(RULES))]
        servers += [stack.enter_context(rig.peer(peer, RULES, TUNINGS[-1]))] if peer else []
        rows = []
        for server in servers:
            edit = partial(re.sub, _ONLY_PATH, r"\1\2")
            url = stack.enter_context(gateway(envoy, rig.folder, {8081: server.port}, edit))
            load = partial(_load, h2load, url, paths, calls // 2)
            cost = median_of([rig.measure(server, load)[0] for _ in range(rounds)])
            rows.append(
                [
                    server.name,
                    cost.cost_cell,
                    f"{cost.per_cpu_second:,.0f}",
                ]
            )
    print_table("Behind Envoy", ["service", "server + Redis µs", "decisions per CPU-second"], rows)
