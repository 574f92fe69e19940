"""What goes wrong while the visitors come. Each fault returns what it excuses."""

import re
import signal
import subprocess
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic, sleep

from chaos.instances import strike
from chaos.record import Period
from chaos.sites.bounds import Leeway
from chaos.sites.plan import target
from chaos.sites.site import Site, program
from chaos.sites.visitors import Visitors
from harness.processes import wait_until

_LONGEST_FREEZE = 15  # Every entrance with a second instance gives up on a check before this.
_RELEASE_SECONDS = 0.1  # A gateway gives a slot back just after the visit has ended.


@dataclass
class Scene:
    """One fault's site and visitors. `user` has spent its `spent` limit."""

    site: Site
    port: int
    user: str
    visitors: Visitors
    notes: list[str] = field(default_factory=list)


Fault = Callable[[Scene], Leeway]
"""Its docstring names its row."""


def flood(scene: Scene) -> Leeway:
    """a flood"""
    requests = scene.site.form.flood_requests
    # The first is 4,000 streams at once, and the second 2,000 connections.
    shape = "-c 40 -m 100" if scene.site.entrance.speaks_http2 else "--h1 -c 2000"
    url = f"http://127.0.0.1:{scene.port}{target('spent', scene.user)}"
    command = [program("h2load"), "-n", str(requests), *shape.split(), url]
    report = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    refused = re.search(r"(\d+) 4xx", report)
    if not refused or refused[1] == "0":
        raise RuntimeError(f"the flood met no limit:\n{report}")
    scene.notes.append(f"{int(refused[1]):,} of {requests:,} refused")
    return Leeway()


def _without_redis(scene: Scene, harm: Callable[[], None], cure: Callable[[], None]) -> Leeway:
    began, visits = monotonic(), scene.visitors.visits
    harm()
    sleep(scene.site.form.site_outage_seconds)
    # Until `on_failure` has had to decide, a frozen Redis has only been slow.
    wait_until(lambda: any(each.kind == "login" and each.status == 503 for each in visits[:]))
    cure()
    scene.site.wait_for_redis()
    outage = Period(began, monotonic())
    fails_open = scene.site.entrance.fails_open
    return Leeway(unchecked=outage) if fails_open else Leeway(turned_away=outage)


def redis_frozen(scene: Scene) -> Leeway:
    """Redis frozen"""
    return _without_redis(scene, scene.site.redis.pause, scene.site.redis.resume)


def redis_killed(scene: Scene) -> Leeway:
    """Redis killed and restarted"""
    return _without_redis(scene, scene.site.redis.kill, scene.site.redis.start)


def _without_an_instance(scene: Scene, number: signal.Signals) -> Leeway:
    site, instance = scene.site, scene.site.instances[0]
    entrance, began = site.entrance, monotonic()
    strike(instance, number)
    struck = monotonic()
    if number == signal.SIGSTOP:
        try:
            sleep(site.form.site_outage_seconds)
            if entrance.has_failover:  # It must cope by itself with the checks that it has sent.
                with suppress(TimeoutError):
                    wait_until(
                        lambda: not scene.visitors.is_waiting_since(struck + 0.5), _LONGEST_FREEZE
                    )
        finally:
            strike(instance, signal.SIGCONT)
    else:
        instance.process.wait()
        struck = monotonic()
        site.restart_first_instance()

    # A client applies its policy to the checks that it sends before the first one has failed.
    is_unasked = entrance.is_client and number != signal.SIGTERM
    noticed = struck + 2 * site.form.client_timeout
    return Leeway(
        unasked=Period(began, noticed) if is_unasked else None,
        turned_away=None if entrance.has_failover else Period(began, monotonic()),
        slots_lost=Period(began - _RELEASE_SECONDS, struck) if number == signal.SIGKILL else None,
    )


def instance_frozen(scene: Scene) -> Leeway:
    """an instance frozen"""
    return _without_an_instance(scene, signal.SIGSTOP)


def instance_stopped(scene: Scene) -> Leeway:
    """an instance stopped and restarted"""
    return _without_an_instance(scene, signal.SIGTERM)


def instance_killed(scene: Scene) -> Leeway:
    """an instance killed and restarted"""
    return _without_an_instance(scene, signal.SIGKILL)


def control(scene: Scene) -> Leeway:
    """control: Redis killed, with nothing excused"""
    redis_killed(scene)
    return Leeway()


FAULTS: list[Fault] = [
    *(flood, redis_frozen, redis_killed),
    *(instance_frozen, instance_stopped, instance_killed),
]
