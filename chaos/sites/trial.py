"""Takes one entrance through every fault, and judges each."""

import resource
import traceback
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from time import monotonic, sleep

import httpx

from chaos import record
from chaos.forms import Form
from chaos.sites import bounds
from chaos.sites.entrances import Entrance
from chaos.sites.faults import FAULTS, Fault, Scene, control
from chaos.sites.plan import KINDS
from chaos.sites.site import Site
from chaos.sites.visitors import Visitors
from chaos.table import Row
from harness.processes import wait_until

HEADINGS = [
    *("through", "fault", "result", "visits", "reached the application"),
    *("past a limit, excused", "slowest reply", "notes"),
]
_CONTROLLED = "nginx"  # One entrance is enough to show that the checks can fail.
_OPEN_FILES = 16_384  # A gateway needs two or three for each connection of the flood.


def run(entrance: Entrance, form: Form, folder: Path, binary: str) -> list[Row]:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
    folder /= entrance.name
    folder.mkdir()
    rows = []
    try:
        with ExitStack() as stack:
            site = Site(entrance, form, folder, binary, stack)
            for fault in FAULTS + [control] * (entrance.name == _CONTROLLED):
                rows.append(_try(site, fault))
    except Exception:  # The other entrances still have something to say.
        rows.append(Row([entrance.name, "the run itself"], [""] * 5, [traceback.format_exc()]))
    return rows


def _try(site: Site, fault: Fault) -> Row:
    user, around = fault.__name__, site.form.visits_around
    site.ask("spent", user, cost=1)
    with site.opened() as port:
        began, asked_before = monotonic(), _requests_of_first_instance(site)
        scene = Scene(site, port, user, visitors := Visitors(port, user))
        try:
            # Harming the first instance proves nothing unless it is in use.
            wait_until(lambda: _requests_of_first_instance(site) > asked_before + len(KINDS))
            wait_until(lambda: len(visitors.visits) >= around)
            leeway = fault(scene)
            goal = len(visitors.visits) + around
            wait_until(lambda: len(visitors.visits) >= goal)
        finally:
            visitors.stop()
        found = _judge(scene, leeway, began)

    visits = visitors.visits
    record.save(visits, site.folder / f"visits-{user}.jsonl")
    if fault is control:
        scene.notes += found.violations
        found.violations = [] if found.violations else ["the checks noticed nothing"]
    figures = [f"{n:,}" for n in (len(visits), found.reached, found.excused)]
    figures += f"{max(each.ended - each.sent for each in visits):.2f} s", "; ".join(scene.notes)
    names = [site.entrance.name, fault.__doc__ or user]
    return Row(names, figures, [*found.violations, *_crashes(site)])


def _requests_of_first_instance(site: Site) -> float:
    lines = httpx.get(f"{site.instances[0].http}/metrics", timeout=20).text.splitlines()
    return sum(float(x.split()[-1]) for x in lines if x.startswith("ratekeeper_requests_total"))


def _judge(scene: Scene, leeway: bounds.Leeway, began: float) -> bounds.Findings:
    """Check the records, once late releases and settlements have had their time."""
    site, give_up_at = scene.site, monotonic() + scene.site.form.recovery
    visits, arrivals = scene.visitors.visits, site.arrivals(began)
    while True:
        found = bounds.check(visits, arrivals, leeway, site.counts(scene.user))
        if found.are_counts_right or monotonic() > give_up_at:
            return found
        sleep(0.1)


def _crashes(site: Site) -> Iterator[str]:
    if any(each.process.poll() is not None for each in site.instances):
        yield "an instance died"
    yield from (f"a crash in {each.log_file}" for each in site.children if "Traceback" in each.log)
