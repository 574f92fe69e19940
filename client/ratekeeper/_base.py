"""All that Client and AsyncClient share: everything but how they wait."""

import inspect
import os
import random
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import ceil, inf
from time import monotonic
from typing import Any, Final

from ratekeeper import _codec
from ratekeeper._cache import Cache, Entry
from ratekeeper._channels import TLS, Target
from ratekeeper._costs import Amount, Cost, Price, amounts_of, price_of
from ratekeeper._failures import Unavailable, Undecided
from ratekeeper._follow_ups import Done, FollowUps, report, settlement
from ratekeeper._reads import EVERYTHING, NOT_HEARD, Filtered, Reads
from ratekeeper._tracing import encode_parent
from ratekeeper._transport import Transport
from ratekeeper._types import (
    Attributes,
    Decision,
    Limits,
    Policy,
    RateLimited,
    Reason,
    Response,
    Usage,
)
from ratekeeper.shared.bounds import MAX_PAUSE_DAYS
from ratekeeper.v1 import limiter_pb2 as pb

MAX_REQUEST_BYTES: Final = (1 << 20) - 4096  # the service's limit, less room for a receipt
MAX_PAUSE: Final = MAX_PAUSE_DAYS * 86_400
_UNAVAILABLE: Final = Reason.UNAVAILABLE
_WITHIN_LIMITS: Final = Reason.WITHIN_LIMITS
_INCOMPLETE: Final = pb.Decision.INCOMPLETE
_MAX_TRIES: Final = 4  # Each further try means an instance with yet other rules.
_NO_SERVICE: Final = Response(503)
_POLL_SECONDS: Final = 0.1


class Session:
    """What belongs to one process. None of it survives a fork."""

    def __init__(self, transport: Transport, reads: Reads) -> None:
        self.reads = reads
        self.transport = transport
        self.cache = Cache()
        self.follow_ups = FollowUps(transport)


class Check:
    """A check that only the service can answer."""

    __slots__ = (
        *("again", "cost", "entry", "estimate", "is_open", "reads", "request", "sent_at"),
        "session",
    )

    session: Session
    entry: Entry
    request: bytes
    cost: Price
    estimate: bool
    is_open: bool
    sent_at: float
    # For `Filtered` attributes, these say what was sent, and prepare the check for other names.
    reads: Reads | None
    again: Callable[[Reads], Decision | Check] | None

    def next_step(self, answer: pb.Decision | Exception) -> Decision | Check:
        """Return the decision or, if the rules read attributes that were left out, a new check."""
        if not (self.again and self.reads) or isinstance(answer, Exception):
            return self.conclude(answer)
        if answer.reason == _INCOMPLETE:
            heard = Reads((answer.reads.version,), frozenset(answer.reads.names))
            self.session.reads = heard
            if len(self.reads.versions) > _MAX_TRIES:
                return self.by_policy(monotonic())
            return self.again(self.reads.union(heard))
        if self.reads is NOT_HEARD:  # Only an older service answers so, and it may read anything.
            self.session.reads = EVERYTHING
        decision = self.conclude(answer)
        if decision.reason is _WITHIN_LIMITS:
            decision._request = self.request
        return decision

    def conclude(self, answer: pb.Decision | Exception) -> Decision:
        if isinstance(answer, Exception):
            if not isinstance(answer, Unavailable):
                raise answer
            if isinstance(answer, Undecided):
                self.entry.forget_denial()
            return self.by_policy(monotonic())
        decision = _codec.decision_of(answer)
        if decision.reason is _UNAVAILABLE or answer.degraded:
            self.entry.forget_denial()
            # A refusal from the shared Redis, perhaps through another instance, still stands.
            known = self.entry.standing_refusal(self.cost, monotonic())
            if known is not None and not decision._lease:
                known.degraded = True
                return known
            decision.degraded = True
        else:
            is_counted = not decision.allowed and answer.counts_refusals  # Each read takes time.
            self.entry.learn(decision, self.cost, self.sent_at, monotonic(), is_counted)
        if self.estimate:
            decision._receipt, decision._forget_refusal = answer.receipt, self.entry.forget_refusal
        if ticket := answer.ticket:
            decision._ticket, decision._forget_refusal = ticket, self.entry.forget_refusal
        return decision

    def by_policy(self, now: float) -> Decision:
        decision = self.entry.standing_refusal(self.cost, now)
        if decision is None:
            decision = Decision(self.is_open, _UNAVAILABLE)
            if not self.is_open:
                decision.retry_after, decision.response = 1.0, _NO_SERVICE
        decision.degraded = True
        if self.estimate:
            decision._receipt = b""
        return decision


class BaseClient:
    """The options and the state that both clients have."""

    _knows_rules = True  # A test double does not, so its tickets say nothing about them.

    def __init__(
        self,
        address: str | Sequence[str] = "127.0.0.1:8081",
        *,
        domain: str,
        on_failure: Policy = "open",
        timeout: float = 0.1,
        tls: TLS | None = None,
        token: str | None = None,
    ) -> None:
        """Make a client. It connects on first use.

        address: the service's gRPC port as HOST:PORT, or a list of them. Calls are spread over all
            that they resolve to.
        domain: the `domain` of the rule file to apply. Inline limits are kept apart by it too.
        on_failure: whether to allow ("open") or refuse ("closed") when the service gives no answer.
            "strict" refuses then, and also if only the standby or a limit's policy would allow.
        timeout: the seconds to wait for an answer, from when the call is sent.
        tls: the files for an encrypted connection. By default it is not encrypted.
        token: sent with each call as a bearer token.

        Raises ValueError for a bad option, and OSError if a TLS file cannot be read.
        """
        addresses = address.split(",") if isinstance(address, str) else list(address)
        addresses = [each.strip() for each in addresses]
        for each in addresses or [""]:
            if each.startswith(("http:", "https:")) or not each.rpartition(":")[2].isdecimal():
                raise ValueError(f"the address {each!r} is not HOST:PORT")
        if not domain:
            raise ValueError("the domain must not be empty")
        if not 0 < timeout < inf:
            raise ValueError("the timeout must be a number of seconds above 0")
        if token is not None and not (
            token.strip() and token.isascii() and token.strip().isprintable()
        ):
            raise ValueError("the token must be printable ASCII")
        self.domain = domain
        """The domain in which this client's checks are made."""
        self._policy = _checked(on_failure)
        metadata = (("authorization", f"Bearer {token.strip()}"),) if token else ()
        self._target = Target(addresses, timeout, tls._credentials() if tls else None, metadata)
        self._session: Session | None = None
        self._lock = threading.Lock()
        _clients.add(self)

    def _new_transport(self) -> Transport:
        return Transport(self._target)

    def _connected(self) -> Session:
        with self._lock:
            self._session = self._session or Session(
                self._new_transport(), NOT_HEARD if self._knows_rules else EVERYTHING
            )
            return self._session

    def _close(self) -> None:
        with self._lock:
            session, self._session = self._session, None
        if session:
            session.follow_ups.close()

    def _prepare(
        self,
        attributes: Attributes | Filtered,
        stated: Cost,
        limits: Limits | None,
        on_failure: Policy | None,
        hold: bool,
        estimate: bool,
        max_delay: float | None,
        more: bytes = b"",
        reads: Reads | None = None,
    ) -> Decision | Check:
        """Return the decision if it can be made without a call, and otherwise the check to send.

        `more` has further encoded fields of the check. `reads` is given only for a second try.
        """
        cost = stated if type(stated) is int and stated >= 0 else price_of(stated)
        session = self._session or self._connected()
        again = None
        if isinstance(attributes, Filtered):
            terms = stated, limits, on_failure, hold, estimate, max_delay, more
            again, reads = partial(self._prepare, attributes, *terms), reads or session.reads
            attributes, more = attributes.make(reads.names), more + reads.encoded
        limit, others = _codec.first_and_others(attributes, limits)
        entry = session.cache.entry(_codec.pairs_of(attributes), limit, more + others)
        now = monotonic()
        policy = self._policy if on_failure is None else _checked(on_failure)
        decision = entry.recent(cost, now)
        if decision is not None:
            decision._receipt = b"" if estimate else None
            return decision
        if len(entry.encoded) > MAX_REQUEST_BYTES:  # it would fail the others in its batch
            return Decision(False, Reason.TOO_LARGE, retry_after=1.0, response=Response())

        check = Check()
        check.entry, check.cost, check.estimate = entry, cost, estimate
        check.is_open = policy == "open"
        if session.transport.is_away:
            return check.by_policy(now)
        max_delay_ms = None if max_delay is None else int(min(max(max_delay, 0), 1e9) * 1000)
        head = _codec.encode_terms(
            self.domain, limit, cost, hold, estimate, max_delay_ms, policy == "strict"
        )
        check.request = head + encode_parent() + entry.encoded
        check.session, check.sent_at = session, now
        check.again, check.reads = again, reads
        return check

    def _settle(self, decision: Decision, cost: Cost, done: Done) -> None:
        if decision._receipt is None and decision.allowed:
            raise ValueError("only a check with estimate=True can be settled")
        price = price_of(cost)
        if not decision._receipt or price == ():  # The service would read no costs as a cost of 0.
            done(False)
            return
        if decision._used:  # The end of its hold must not overtake this settlement.
            decision._used.clear()
        self._connected().follow_ups.start(settlement(decision, price), done)

    def _report(
        self, decision: Decision, status: int | None, costs: Mapping[str, Amount] | None, done: Done
    ) -> None:
        if status is not None and not (isinstance(status, int) and 100 <= status <= 999):
            raise ValueError(f"{status!r} is not an HTTP status")
        if costs is not None and not isinstance(costs, Mapping):
            raise TypeError('a report\'s costs have names, as in {"output": 312}')
        amounts = amounts_of(costs or {})
        if not decision._ticket:
            done(False)
            return
        follow_up, decision._ticket = report(decision, status or 0, amounts), ""
        self._connected().follow_ups.start(follow_up, done)

    def _usage(
        self,
        attributes: Attributes,
        limits: Limits | None,
        done: Callable[[list[Usage] | Exception], object],
    ) -> None:
        request = _caller(pb.UsageRequest(domain=self.domain), attributes, limits)
        self._connected().transport.start("Usage", request, _codec.parse_usage, done)

    def _pause(
        self, attributes: Attributes, seconds: float, limits: Limits | None, done: Done
    ) -> None:
        if not 0 <= seconds <= MAX_PAUSE:
            raise ValueError(f"a pause lasts from 0 to {MAX_PAUSE:,} seconds, not {seconds!r}")
        asked = pb.PauseRequest(domain=self.domain, duration_ms=ceil(seconds * 1000))

        def finish(result: bool | Exception) -> None:
            done(False if isinstance(result, Unavailable) else result)

        request = _caller(asked, attributes, limits)
        self._connected().transport.start("Pause", request, lambda _: True, finish)


def _caller(
    asked: pb.UsageRequest | pb.PauseRequest, attributes: Attributes, limits: Limits | None
) -> bytes:
    request = _codec.encode_caller(asked, attributes, limits)
    if len(request) > MAX_REQUEST_BYTES:
        raise ValueError("the attributes are over 1 MiB")
    return request


def pause_before_retry(refusal: Decision, give_up_at: float) -> float:
    """For `wait`. Raises RateLimited if waiting cannot help in time."""
    left = give_up_at - monotonic()
    if refusal.reason is Reason.CONCURRENCY and left > 0:
        return min(_POLL_SECONDS * random.uniform(0.5, 1.5), left)
    if refusal.reason in (Reason.RATE, Reason.BANNED) and refusal.retry_after <= left:
        return refusal.retry_after
    raise RateLimited(refusal)


def attributes_for[T](
    source: Attributes | Callable[..., T], /, *args: Any, **kwargs: Any
) -> Attributes | T:
    return source(*args, **kwargs) if callable(source) else source


def check_decorated(function: Callable[..., object], is_async: bool) -> None:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError("a generator's work comes after it returns; use `hold` inside it")
    if inspect.iscoroutinefunction(function) != is_async:
        raise TypeError("use AsyncClient for `async def` functions, and Client for the others")


def _checked(policy: Policy) -> Policy:
    if policy not in ("open", "closed", "strict"):
        raise ValueError(f'on_failure must be "open", "closed" or "strict", not {policy!r}')
    return policy


_clients: weakref.WeakSet[BaseClient] = weakref.WeakSet()
_inherited: list[Session] = []  # never freed: closing a parent's channel in the child can hang


def _after_fork() -> None:
    for client in _clients:
        if client._session:
            _inherited.append(client._session)
        client._session, client._lock = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
