"""What `on_failure: local` adds to the headline case while Redis is well."""

from bench.pairs import added_cells
from bench.realistic import RULES, Visits
from bench.rig import Rig, print_table
from bench.versus import MANY


def run(rig: Rig, earlier: str | None, calls: int, rounds: int) -> None:
    with (
        rig.ours(RULES, commit=earlier or "") as plain,
        rig.ours(f"{RULES}on_failure: local\n") as local,
    ):
        costs: dict[int, list[float]] = {plain.pid: [], local.pid: []}
        for turn in range(10 * rounds + 1):
            visits = Visits.zipf(calls // 5)  # So many calls bring some refusals.
            for server in (plain, local)[:: 1 if turn % 2 else -1]:
                costs[server.pid].append(visits.measure(rig, server, MANY).total_us)
    cells = added_cells(*(each[1:] for each in costs.values()))  # The first round warms them up.
    header = [plain.name, "with `on_failure: local`", "added (quartiles)"]
    print_table("Server + Redis CPU for each decision, in µs", header, [cells])
