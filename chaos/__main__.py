"""Runs the scenarios, prints a table for each family, and exits with 1 on any violation."""

import argparse
import os
import shutil
import sys
import tempfile
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from chaos import changes, failovers, flood, kills, misuse, outages, sabotage, standbys
from chaos.forms import FULL, SHORT, Form
from chaos.sites import trial as sites
from chaos.sites.entrances import ENTRANCES
from chaos.table import Row, print_table
from chaos.trial import Result, Trial
from ratekeeper_server.store.embedded import find_server

Scenario = Callable[[Trial], None]
"""Its docstring names its row."""

SCENARIOS: list[Scenario] = [
    changes.script_flush,
    changes.rule_reload,
    changes.rolling_restart,
    changes.resharding,
    outages.lost_reply,
    outages.paused,
    outages.restarted,
    outages.out_of_memory,
    outages.not_there_yet,
    standbys.local_restarted,
    standbys.local_paused,
    standbys.local_shard_dead,
    standbys.local_workers,
    failovers.sentinel_failover,
    failovers.sentinel_demoted,
    failovers.cluster_failover,
    failovers.cluster_frozen,
    failovers.cluster_demoted,
    kills.instance_killed,
    kills.holder_killed,
    flood.key_flood,
    misuse.slow_callers,
    misuse.reset_flood,
    misuse.bad_input,
    sabotage.off_by_one,
    sabotage.charges_refusals,
    sabotage.careless_standby,
]
_HEADINGS = [
    *("fault", "result", "calls", "failed", "over-admitted", "counts lost"),
    *("slowest answer", "right again after", "notes"),
]


def _run(scenario: Scenario, form: Form, folder: Path, binary: str) -> Row:
    folder /= scenario.__name__
    folder.mkdir()
    trial = Trial(form, folder, binary, ExitStack())
    try:
        with trial.stack:
            scenario(trial)
            trial.judge()
    except Exception:  # the other scenarios still have something to say
        trial.result.violations.append(traceback.format_exc())
    return _row(scenario, trial.result)


def _row(scenario: Scenario, result: Result) -> Row:
    found = result.findings
    notes = list(result.notes)
    if result.failed and found.charged_unanswered:
        notes.append(f"counts left by failed calls: {found.charged_unanswered}")
    figures = [
        *(f"{n:,}" for n in (result.calls, result.failed, found.over_admitted, found.lost)),
        f"{result.slowest * 1000:.0f} ms",
        "" if result.recovery is None else f"{result.recovery:.2f} s",
        "; ".join(notes),
    ]
    return Row([scenario.__doc__ or scenario.__name__], figures, result.violations)


def main() -> int:
    by_name = {each.__name__: each for each in SCENARIOS}
    entrance_by_name = {each.name: each for each in ENTRANCES}
    known = [*by_name, *entrance_by_name]
    parser = argparse.ArgumentParser("python -m chaos", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"only these: {', '.join(known)}")
    parser.add_argument("--short", action="store_true", help="brief faults and loose times, for CI")
    parser.add_argument("--workers", type=int, default=1, help="of each instance")
    parser.add_argument("--server", help="the redis-server or valkey-server to run")
    parser.add_argument("--keep", action="store_true", help="keep the records even if all is well")
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"no such scenario: {', '.join(sorted(unknown))}")
    binary = shutil.which(options.server or find_server())
    if not binary:
        parser.error(f"no such program: {options.server}")

    form = replace(SHORT if options.short else FULL, workers=options.workers)
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    names = list(dict.fromkeys(options.names)) or known
    binary = os.path.abspath(binary)
    violations = []
    if scenarios := [by_name[name] for name in names if name in by_name]:
        with ThreadPoolExecutor(form.at_once) as pool:
            rows = pool.map(partial(_run, form=form, folder=folder, binary=binary), scenarios)
            violations += print_table(_HEADINGS, rows)
    if entrances := [entrance_by_name[name] for name in names if name in entrance_by_name]:
        with ThreadPoolExecutor(form.sites_at_once) as pool:
            runs = pool.map(partial(sites.run, form=form, folder=folder, binary=binary), entrances)
            violations += print_table(sites.HEADINGS, chain.from_iterable(runs))
    if violations or options.keep:
        print(*violations, f"The verdicts and logs are in {folder}", sep="\n", file=sys.stderr)
    else:
        shutil.rmtree(folder)
    return bool(violations)


if __name__ == "__main__":
    sys.exit(main())
