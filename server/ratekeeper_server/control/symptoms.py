"""Finds what is wrong in what the instances report. It asks Redis nothing."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Final

from ratekeeper_server.control.findings import ROOM_FIX, Finding, Level, cause_of, failure
from ratekeeper_server.control.instances import LATELY_SECONDS, Instance
from ratekeeper_server.control.memory import Memory
from ratekeeper_server.text import listing

MOST_NOTICES: Final = 10
SILENCE_WARNING_SECONDS: Final = 600  # After this, an instance is taken to have been replaced.


def symptoms(instances: list[Instance], memory: Memory | None) -> list[Finding]:
    """Return the findings. `memory` is that of the fullest server, if it is known."""
    running = [each for each in instances if each.status == "running"]
    return [
        *_cut_off(running),
        *_answers(running),
        *_closed(running, memory),
        *_standbys(running),
        *_notices(running),
        *_secrets(running),
        *_absent(instances),
        *_releases(running),
        *_reloads(running),
        *_control_planes([each for each in running if each.xds]),
        *_versions(running),
    ]


def _grouped(
    instances: list[Instance], keys: Callable[[Instance], Iterable[str]]
) -> dict[str, tuple[str, ...]]:
    """Return the names of the instances that have each key. An empty key is left out."""
    names = defaultdict(list)
    for each in instances:
        for key in filter(None, keys(each)):
            names[key].append(each.name)
    return {key: tuple(found) for key, found in names.items()}


def _cut_off(running: list[Instance]) -> Iterator[Finding]:
    cut_off = [each for each in running if each.is_cut_off]
    errors = {each.name: each.redis_error or "no answer" for each in cut_off}
    for names in _grouped(cut_off, lambda each: [cause_of(errors[each.name]).summary]).values():
        effect = f"`on_failure` decides on {listing(names)}"
        if len(cut_off) < len(running):
            effect += "; an idle instance may not have noticed yet"
        yield failure("verdicts", errors[names[0]], effect)._replace(instances=names)


def _answers(running: list[Instance]) -> Iterator[Finding]:
    """Judge the requests that went without Redis's verdict. They are a problem while they last."""
    for kind, flag, what in (
        ("unavailable", "no verdicts", "got no verdict"),
        ("degraded", "degraded answers", "got a degraded answer"),
    ):
        lately = [each for each in running if each.lately[kind]]
        affected = lately or [each for each in running if each.last_minute[kind]]
        if not affected:
            continue
        counts = sum((each.lately if lately else each.last_minute for each in affected), Counter())
        names = tuple(each.name for each in affected)
        span = f"{LATELY_SECONDS} s" if lately else "minute"
        requests = "1 request" if counts[kind] == 1 else f"{counts[kind]:,} requests"
        text = f"{requests} {what} on {listing(names)} in the last {span}"
        if causes := dict(cause for each in affected for cause in each.causes[kind]):
            text += f" (cause: {listing(causes, ' and ')})"
        fix = "read the log for the cause; if it has none, Redis or the instance is overloaded"
        if kind == "degraded" and counts["local"]:
            text += f"; the standby judged {counts['local']:,} of them"
        if kind == "degraded" and counts["overflowed"]:
            text += f"; {counts['overflowed']:,} came from new callers of a closed limit"
            fix = ROOM_FIX
        if causes:
            fix = listing(causes.values(), "; ")
        level: Level = "problem" if lately else "warning"
        yield Finding("verdicts", level, text, fix, flag if lately else f"had {flag}", names)


def _closed(running: list[Instance], memory: Memory | None) -> Iterator[Finding]:
    closed = {f"{domain}/{label}"[:200] for each in running for domain, label in each.closed}
    if closed:
        fill = f"has {memory} in use" if memory and memory.cap else "is nearly full"
        text = (
            f"Redis {fill}, so new callers of these limits get no key there, and are judged by "
            f"each instance's share: {listing(sorted(closed))}"
        )
        fix = f"if this is no flood of new callers, {ROOM_FIX}"
        yield Finding("closed limits", "problem", text, fix, "limits are closed")


def _standbys(running: list[Instance]) -> Iterator[Finding]:
    for state, names in _grouped(running, lambda each: [each.lacks_standby]).items():
        text = f"the standby is {state} on {listing(names)}, so `on_failure: local` acts as `error`"
        fix = "read the instance's log for why its standby does not start, and then restart it"
        yield Finding("standby", "problem", text, fix, f"standby is {state}", names)
    if names := tuple(each.name for each in running if each.unsent):
        buckets = sum(each.unsent for each in running)
        text = f"use in {buckets:,} of the buckets on {listing(names)} is not yet added to Redis"
        fix = "keep those instances running until Redis is back and has it, or that use is lost"
        yield Finding("unsent use", "warning", text, fix, "unsent use", names)


def _notices(running: list[Instance]) -> Iterator[Finding]:
    by_text = _grouped(running, lambda each: each.notices)
    for text in sorted(by_text, key=lambda each: (-len(by_text[each]), each))[:MOST_NOTICES]:
        fix = "compare the caller's set-up with the rules"
        yield Finding("traffic", "warning", text, fix, "a caller's set-up is wrong")


def _outside_majority(groups: dict[str, tuple[str, ...]]) -> tuple[str, ...]:
    usual = max(groups.values(), key=len)
    return tuple(name for names in groups.values() if names is not usual for name in names)


def _secrets(running: list[Instance]) -> Iterator[Finding]:
    groups = _grouped(running, lambda each: each.keys)
    if len(groups) > 1:
        sides = listing([listing(names) for names in groups.values()], " against ")
        text = f"the instances' secrets differ, so each grants the whole limit: {sides}"
        fix, others = "give all the same --secret", _outside_majority(groups)
        yield Finding("secret", "problem", text, fix, "other secret", others)


def _absent(instances: list[Instance]) -> Iterator[Finding]:
    silent = [each for each in instances if each.status == "silent"]
    if names := [each.name for each in silent if each.silent_for < SILENCE_WARNING_SECONDS]:
        text = f"{listing(names)} went silent without saying that it was stopping"
        fix = "if it should be running, read its log"
        yield Finding("instances", "warning", text, fix, "an instance is silent")
    if names := [each.name for each in instances if each.status == "unknown"]:
        text = f"nothing can be heard of {listing(names)} without Redis"
        yield Finding("instances", "warning", text, "ask each at its own admin port")
    if names := [each.name for each in instances if each.status == "stopped"]:
        yield Finding("instances", "ok", f"stopped in the last hour: {listing(names)}")
    if not any(each.status == "running" for each in instances):
        fix = "start one; if one is running, give the same --redis and --prefix as it has"
        yield Finding("instances", "warning", "none is reporting", fix)


def _releases(running: list[Instance]) -> Iterator[Finding]:
    """Name each instance's version. A mix is no fault, since every upgrade passes through one."""
    for version, names in _grouped(running, lambda each: [each.version]).items():
        yield Finding("instances", "ok", f"Ratekeeper {version} on {listing(names)}")


def _reloads(running: list[Instance]) -> Iterator[Finding]:
    for problems, names in _grouped(
        running, lambda each: ["; ".join(each.reload_problems)]
    ).items():
        text = f"a reload failed on {listing(names)}, so earlier rules are in force: {problems}"
        fix = "mend the file, which a restart would refuse; `ratekeeper validate` checks it"
        yield Finding("rules", "problem", text, fix, "reload failed", names)


def _control_planes(following: list[Instance]) -> Iterator[Finding]:
    for cause, names in _grouped(following, lambda each: [each.xds["rejection"]]).items():
        text = f"the control plane's rules were refused on {listing(names)}: {cause}"
        fix = "mend that resource in the control plane; the earlier rules stay in force"
        yield Finding("xDS", "problem", text, fix, "rules refused", names)
    fix = "check the control plane, CONFIG_GRPC_XDS_NODE_ID and the other CONFIG_GRPC_XDS_*"
    if names := tuple(each.name for each in following if not each.xds["has_rules"]):
        text = f"the control plane has sent no rules to {listing(names)}, so there are no verdicts"
        yield Finding("xDS", "problem", text, fix, "no rules", names)
    for cause, names in _grouped(following, lambda each: [each.xds["outage"]]).items():
        text = f"the control plane is away, so the rules cannot change on {listing(names)}: {cause}"
        yield Finding("xDS", "warning", text, fix, "control plane is away", names)
    for version, names in _grouped(following, lambda each: [each.xds["version"]]).items():
        yield Finding("xDS", "ok", f"version {version[:100]} on {listing(names)}")


def _versions(running: list[Instance]) -> Iterator[Finding]:
    """Compare the instances that reloaded well. The others differ for a reason that is known."""
    sound = [each for each in running if not (each.reload_problems or each.xds.get("rejection"))]
    groups = _grouped(sound, lambda each: each.rules_versions)
    text = "; ".join(f"{version} on {listing(names)}" for version, names in groups.items())
    if len(groups) > 1:
        text, fix = f"the instances run different rules: {text}", "give each the same files"
        yield Finding("rules", "problem", text, fix, "other rules", _outside_majority(groups))
    elif groups and len(sound) == len(running):
        if older := [each.name for each in running if not each.tells_of_reloads]:
            text += f"; a failed reload on {listing(older)} would show only in its log"
        yield Finding("rules", "ok", text)
