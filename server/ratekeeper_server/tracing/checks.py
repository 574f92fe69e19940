"""Notes what a span says of a sampled check, whichever front end it came by."""

from collections.abc import Callable
from time import time_ns
from typing import Any, Final, NamedTuple

from ratekeeper_server.limiter import Limiter, Replier, Request, UnknownDomain, Verdict
from ratekeeper_server.text import text_of
from ratekeeper_server.tracing.sampling import Sampler

_UNKNOWN: Final = b"(unknown)"
_LONGEST_DOMAIN: Final = 200


class Record(NamedTuple):
    """A finished check."""

    traceparent: bytes
    domain: bytes
    began_ns: int
    ended_ns: int
    result: Verdict | str  # Without a verdict, this is the kind of error.

    def attributes(self) -> dict[str, str | int | bool]:
        """Return the span's attributes. Logs and replies may quote a caller, but these never do."""
        verdict = self.result
        found: dict[str, str | int | bool] = {"ratekeeper.domain": text_of(self.domain)}
        if isinstance(verdict, str):
            return found | {"ratekeeper.verdict": "none", "error.type": verdict}
        found["ratekeeper.verdict"] = "allowed" if verdict.allowed else "refused"
        found["ratekeeper.reason"] = verdict.reason.name.lower()
        if verdict.limit:
            found["ratekeeper.limit"] = verdict.limit.label or "(inline)"
        if verdict.degraded:
            found["ratekeeper.degraded"] = True
        return found


class _Recorder:
    """Stands in for a sampled check's replier, and so sees every way in which the check can end."""

    __slots__ = ("_export", "_replier", "_start")

    def __init__(
        self, replier: Replier, traceparent: bytes, domain: bytes, export: Callable[[Record], None]
    ) -> None:
        self._replier, self._export = replier, export
        self._start = traceparent, domain, time_ns()

    def end(self, result: Verdict | str) -> None:
        self._export(Record(*self._start, time_ns(), result))

    def reply(self, verdict: Verdict) -> bool:
        self.end(verdict)
        return self._replier.reply(verdict)

    def fail(self, reason: str) -> None:
        self.end("unavailable")  # The reason may quote Redis, which may quote a command.
        self._replier.fail(reason)

    def if_unheard(self, undo: Callable[[], object]) -> None:
        self._replier.if_unheard(undo)


class TracedLimiter(Limiter):
    """A limiter that records a sample of its checks. A service without traces has the plain one."""

    def __init__(self, sampler: Sampler, export: Callable[[Record], None], *parts: Any) -> None:
        """The parts are those that `Limiter` takes."""
        super().__init__(*parts)
        self._is_sampled, self._export = sampler.takes, export

    def match(self, request: Request) -> Request | None:
        traceparent = request.origin.traceparent
        if not self._is_sampled(traceparent):
            return Limiter.match(self, request)  # This is faster than `super()`.
        recorder = _Recorder(request.replier, traceparent, self._domain_of(request), self._export)
        request.replier = recorder
        try:
            return Limiter.match(self, request)
        except Exception as error:
            recorder.end("unknown_domain" if isinstance(error, UnknownDomain) else "bad_request")
            raise

    def _domain_of(self, request: Request) -> bytes:
        """Return the domain to show. A name that has no limits could be any text of a caller's."""
        is_inline = request.options and request.options.inline_limit
        is_known = is_inline or request.domain in self._rules.current.domains
        return request.domain[:_LONGEST_DOMAIN] if is_known else _UNKNOWN
