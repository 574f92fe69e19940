"""Between our types and protobuf's."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, Final
from uuid import UUID

from google.protobuf.message import DecodeError, Message

from ratekeeper._costs import MAX_AMOUNT, Price, plain_number
from ratekeeper._failures import Unavailable, Undecided, answered_error
from ratekeeper._types import (
    Attributes,
    Decision,
    Limit,
    Limits,
    OtherLimit,
    Reason,
    Response,
    Usage,
)
from ratekeeper.shared.wire import field
from ratekeeper.v1 import limiter_pb2 as pb

type Pairs = tuple[tuple[str, str | bytes], ...]

_REASONS: Final = {pb.Decision.Reason.Value(each.name): each for each in Reason}
_ALLOWING: Final = {pb.Decision.WITHIN_LIMITS, pb.Decision.NO_LIMIT}
_NONSENSE: Final = "the reply made no sense"


def pairs_of(attributes: Attributes) -> Pairs:
    pairs: list[tuple[str, str | bytes]] = []
    for name, value in attributes.items():
        if type(value) is str:
            pairs.append((name, value))
        elif isinstance(value, list | tuple):
            pairs += [(name, _text(name, each)) for each in value]
        elif value is not None:
            pairs.append((name, _text(name, value)))
    return tuple(pairs)


def _text(name: str, value: object) -> str | bytes:
    if isinstance(value, str | bytes):
        return value
    if isinstance(value, int | UUID):
        return str(value).lower()  # true and false, as in a rule file
    # Its `str` might differ for each object, and so get a fresh bucket every time.
    raise TypeError(
        f"the attribute {name!r} is a {type(value).__name__}; give text or a whole number"
    )


def encode_attributes(pairs: Pairs) -> bytes:
    """Joined by hand, which is several times faster. Any value goes as raw_value."""
    return b"".join(
        [
            field(
                2,
                _name(name)
                + field(
                    3, value.encode(errors="surrogatepass") if isinstance(value, str) else value
                ),
            )
            for name, value in pairs
        ]
    )


@lru_cache(maxsize=256)
def _name(name: str) -> bytes:
    return field(1, name.encode(errors="replace"))


@lru_cache(maxsize=256)
def encode_terms(
    domain: str,
    limit: Limit | None,
    cost: Price,
    hold: bool,
    estimate: bool,
    max_delay_ms: int | None,
    strict: bool,
) -> bytes:
    return pb.CheckRequest(
        domain=domain,
        limit=_inline(limit),
        hold=hold,
        estimate=estimate,
        max_delay_ms=max_delay_ms,
        strict=strict,
        **cost_fields(cost),
    ).SerializeToString()


def _inline(limit: Limit | None) -> pb.InlineLimit | None:
    return pb.InlineLimit(**vars(limit)) if limit else None


def cost_fields(price: Price) -> dict[str, Any]:
    """Return the fields in which a check or a settlement states a price."""
    return {"cost": min(price, MAX_AMOUNT)} if isinstance(price, int) else {"costs": dict(price)}


def encode_together(parts: Iterable[tuple[Attributes, Limit]], number: int = 9) -> bytes:
    """Encode more inline limits, each with its attributes, as a check's field or another."""
    return b"".join(
        [field(number, encode_attributes(pairs_of(own)) + _part(limit)) for own, limit in parts]
    )


@lru_cache(maxsize=256)
def _part(limit: Limit) -> bytes:
    return pb.Part(limit=_inline(limit)).SerializeToString()


def encode_earlier(decisions: Iterable[Decision]) -> bytes:
    """Encode the checks that a web request has passed, so that none is counted twice."""
    return b"".join([field(10, each._request) for each in decisions if each._request])


def encode_paid(domain: str, attributes: Attributes, limit: Limit, price: Price) -> bytes:
    """Encode what a web request has paid into one inline limit, as an earlier check."""
    terms = pb.CheckRequest(domain=domain, limit=_inline(limit), **cost_fields(price))
    return field(10, terms.SerializeToString() + encode_attributes(pairs_of(attributes)))


def first_and_others(
    attributes: Attributes, limits: Limits | None, number: int = 9
) -> tuple[Limit | None, bytes]:
    """Return a request's own limit, and its others as `encode_together` gives them."""
    if limits is None or isinstance(limits, Limit):
        return limits, b""
    if isinstance(limits, str) or not all(isinstance(each, Limit) for each in limits):
        raise TypeError(f'a limit is a Limit("5/m") or a list of them, not {limits!r}')
    if not limits:
        raise ValueError("the list of limits is empty; for the domain's rules, give None")
    return limits[0], encode_together([(attributes, each) for each in limits[1:]], number)


def encode_caller(
    request: pb.UsageRequest | pb.PauseRequest, attributes: Attributes, limits: Limits | None
) -> bytes:
    """Complete a request that names limits as a check does."""
    first, others = first_and_others(attributes, limits, 4)
    if own := _inline(first):
        request.limit.CopyFrom(own)
    # A check has its attributes in the same field.
    return request.SerializeToString() + encode_attributes(pairs_of(attributes)) + others


def encode_many(checks: Sequence[bytes]) -> bytes:
    return b"".join([field(1, check) for check in checks])


def parse[M: Message](kind: type[M], reply: bytes) -> M:
    try:
        return kind.FromString(reply)
    except DecodeError:
        raise Unavailable(_NONSENSE) from None


def parse_one(reply: bytes) -> pb.Decision:
    return _checked(parse(pb.Decision, reply))


def parse_many(count: int, reply: bytes) -> Sequence[pb.Decision | Exception]:
    decisions = parse(pb.CheckManyResponse, reply).decisions[:]
    if len(decisions) != count:
        raise Unavailable(_NONSENSE)
    answers = [
        answered_error(each.error.code, each.error.message)
        if each.HasField("error")
        else _checked(each)
        for each in decisions
    ]
    if all(isinstance(each, Undecided) for each in answers):
        raise Undecided(answers[0])  # The transport then prefers another address.
    return answers


def parse_usage(reply: bytes) -> list[Usage]:
    return [
        Usage(
            name=each.name,
            used=plain_number(each.used),
            remaining=plain_number(each.remaining),
            limit=plain_number(each.limit),
            reset_after=each.reset_after_ms / 1000,
            period=each.period_ms / 1000,
            decimals=each.decimals,
            banned_for=each.banned_for_ms / 1000,
            shadow=each.shadow,
            override=each.override,
        )
        for each in parse(pb.UsageResponse, reply).limits
    ]


def _checked(answer: pb.Decision) -> pb.Decision:
    # Almost any bytes parse as some message.
    if answer.allowed != (answer.reason in _ALLOWING) and answer.reason != pb.Decision.UNAVAILABLE:
        raise Unavailable(_NONSENSE)
    return answer


def decision_of(answer: pb.Decision) -> Decision:
    decision = Decision(answer.allowed, _REASONS.get(answer.reason, Reason.RATE))
    if answer.HasField("limit"):
        state = answer.limit
        decision.limit, decision.remaining = state.name, state.remaining
        decision.reset_after = state.reset_after_ms / 1000
        decision._refill_after = state.refill_after_ms / 1000
        decision._rate = state.count, state.period_ms
        if exact := state.exact_remaining:
            decision.remaining = plain_number(exact)
        if others := answer.others:
            decision._others = tuple(map(_other_limit, others))
        decision._hides_limits = answer.hides_limits
    if shadow := answer.shadow:
        decision.would_refuse = tuple(each.name for each in shadow if each.over)
    if decision.allowed:
        decision.delay = answer.delay_ms / 1000
        if lease := answer.lease:
            decision._lease = lease, answer.lease_ms / 1000
        return decision
    wanted = answer.response
    headers = tuple((each.name, each.value) for each in wanted.headers)
    decision.response = Response(wanted.status, headers, wanted.body, wanted.drop)
    # Where no wait is known to help, a caller that loops on this should still not spin.
    decision.retry_after = (answer.retry_after_ms or decision._rate[1] or 1000) / 1000
    if decision.reason is Reason.CONCURRENCY:
        decision.retry_after = min(decision.retry_after, 1.0)  # slots come back before leases end
    return decision


def _other_limit(state: pb.LimitState) -> OtherLimit:
    refill_after = (state.refill_after_ms or state.reset_after_ms) / 1000
    return OtherLimit(state.name, state.count, state.period_ms, state.remaining, refill_after)
