"""Envoy's ShouldRateLimit."""

from collections.abc import Callable
from typing import Final

from google.protobuf.message import DecodeError

from ratekeeper.v1 import envoy_pb2, undecoded_pb2
from ratekeeper_server.frontends import envoy_reply
from ratekeeper_server.frontends.call import Call
from ratekeeper_server.frontends.envoy_extras import Extras
from ratekeeper_server.frontends.envoy_request import LEASE, NoUnit, decode, take_ending
from ratekeeper_server.frontends.reported_costs import reported_costs
from ratekeeper_server.limiter import Abilities, Limiter, Request, Verdict
from ratekeeper_server.model import MAX_CHARGES, MAX_ENTRIES
from ratekeeper_server.rpc.grpc_method import MAX_MESSAGE, Method, Status
from ratekeeper_server.rules.matching.matcher import TooLarge

SERVICE: Final = "envoy.service.ratelimit.v3.RateLimitService"

# An unknown domain passes, as it does in envoyproxy/ratelimit.
_ENVOY: Final = Abilities(name="Envoy", needs_domain=False)
_AT_MOST: Final = slice(MAX_CHARGES + 1)  # A slice is faster to walk than the field itself.
_UNREADABLE: Final = "not a RateLimitRequest"
_parse: Final = undecoded_pb2.RateLimitRequest.FromString


class _Replier:
    """Encodes a verdict with one status for each of the request's descriptors."""

    __slots__ = ("call", "statuses")

    call: Call
    statuses: int

    def reply(self, verdict: Verdict) -> bool:
        return self.call.reply(envoy_reply.encode(verdict, self.statuses))

    def fail(self, reason: str) -> None:
        self.call.fail(Status.UNAVAILABLE, reason)

    def if_unheard(self, undo: Callable[[], object]) -> None:
        self.call.if_unheard(undo)


class _ReplierWithExtras(_Replier):
    """Adds what envoyproxy/ratelimit's options add to a reply."""

    def __init__(self, extras: Extras, message: bytes) -> None:
        self._extras, self._message = extras, message

    def reply(self, verdict: Verdict) -> bool:
        encoded = envoy_reply.encode(verdict, self.statuses)
        return self.call.reply(self._extras.add(self._message, encoded, verdict.rules))


class _EndingReplier(_Replier):
    """Says OK to the end of a stream, whether or not its token was still unspent."""

    def reply(self, verdict: Verdict) -> bool:
        return super().reply(Verdict())


class EnvoyService:
    """Serves ShouldRateLimit."""

    def __init__(self, limiter: Limiter, extras: Extras | None) -> None:
        self._limiter = limiter
        self._extras = extras
        steps = self._read, self._match, self._charge
        self.method = Method(steps, on_too_large=self.too_large)
        self.methods = {f"/{SERVICE}/ShouldRateLimit": self.method}

    def too_large(self, call: Call, what: object = f"{MAX_MESSAGE} bytes") -> None:
        replier = _ReplierWithExtras(self._extras, b"") if self._extras else _Replier()
        replier.call, replier.statuses = call, 0
        self._limiter.refuse_too_large(replier, what)

    def _read(self, call: Call, message: bytes) -> Request | None:
        try:
            request = _parse(message)
            domain, descriptors = request.domain, request.descriptors[_AT_MOST]
            if not domain or not descriptors:
                what = "descriptor list" if domain else "domain"
                call.fail(Status.INVALID_ARGUMENT, f"the {what} must not be empty")
                return None
            if len(descriptors) > MAX_CHARGES:
                raise TooLarge(f"{MAX_CHARGES} descriptors")
            if len(message) > 2 * MAX_ENTRIES:  # An entry takes two bytes at least.
                _check_entries(message)
            if message.find(LEASE) >= 0 and self._only_finishes(call, descriptors):
                return None
            replier = _ReplierWithExtras(self._extras, message) if self._extras else _Replier()
            replier.call, replier.statuses = call, len(descriptors)
            cost = request.hits_addend or 1
            return Request(_ENVOY, replier, domain, descriptors, decode, cost, call.timeout, call)
        except TooLarge as what:
            self.too_large(call, what)
        except DecodeError:
            call.fail(Status.INVALID_ARGUMENT, _UNREADABLE)
        return None

    def _match(self, call: Call, request: Request) -> Request | None:
        try:
            return self._limiter.match(request)
        except DecodeError:
            call.fail(Status.INVALID_ARGUMENT, _UNREADABLE)
        except NoUnit:
            call.fail(Status.INVALID_ARGUMENT, "a limit override needs a unit")
        return None

    def _charge(self, call: Call, request: Request) -> None:
        self._limiter.charge(request)

    def _only_finishes(self, call: Call, descriptors: list[bytes]) -> bool:
        """Finish the request whose token has come back. If that is all to do, answer too."""
        (tokens, status, cost_header), count = take_ending(descriptors)
        costs = reported_costs(cost_header)
        if count < len(descriptors):
            # This goes apart, so that it is finished whatever becomes of the rest.
            self._limiter.follow_ups.finish(tokens, status, costs)
            return False
        replier = _EndingReplier()
        replier.call, replier.statuses = call, len(descriptors)
        if not self._limiter.follow_ups.finish(tokens, status, costs, replier, call.timeout):
            replier.reply(Verdict())
        return True


def _check_entries(message: bytes) -> None:
    descriptors = envoy_pb2.RateLimitRequest.FromString(message).descriptors
    if sum(len(each.entries) for each in descriptors) > MAX_ENTRIES:
        raise TooLarge(f"{MAX_ENTRIES} entries")
