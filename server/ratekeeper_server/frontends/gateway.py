"""What the checks of nginx, HAProxy, Traefik and Caddy share: a forwarded HTTP request."""

from functools import partial

from ratekeeper_server.decision import DENIAL, Decision, decide, too_large
from ratekeeper_server.engine import Engine, Job
from ratekeeper_server.model import MAX_ENTRIES, Outcome
from ratekeeper_server.notices import notice
from ratekeeper_server.rules.live import LiveRules
from ratekeeper_server.rules.matching.charges import Denied, TooLarge, taking, without_slots
from ratekeeper_server.rules.matching.limit_list import LimitList
from ratekeeper_server.store.leases import lease_id
from ratekeeper_server.text import printable, quoted


class WrongDomain(Exception):
    """A mistake in the gateway's configuration, which must not turn limits off quietly."""


class GatewayCheck(Job):
    __slots__ = ("engine",)

    engine: Engine
    cannot_release = ""  # if the gateway cannot give a slot back, what to call it

    def answer(self, decision: Decision, lease: str) -> bool:
        """Returns whether the gateway was still there."""
        raise NotImplementedError

    def decided(self, outcomes: list[Outcome]) -> bool:
        decision = decide(self.charges, outcomes)
        lease = lease_id(self.holds) if self.holds and decision.allowed else ""
        if decision.delay_us:
            return self.engine.answer_later(
                self, decision.delay_us, partial(self.answer, decision, lease)
            )
        return self.answer(decision, lease)

    def degraded(self, decision: Decision) -> None:
        self.answer(decision, "")


class Gateways:
    def __init__(self, rules: LiveRules, engine: Engine, max_delay: float) -> None:
        self._rules = rules
        self.engine = engine
        self._max_delay_us = max_delay * 1e6

    def domain(self, name: bytes) -> LimitList:
        domain = self._rules.current.domains.get(name)
        if not isinstance(domain, LimitList):
            message = printable(
                f"no rule file with `limits` has the domain {quoted(name.decode(errors='replace'))}"
            )
            notice(message)
            raise WrongDomain(message)
        return domain

    def check(self, check: GatewayCheck, domain: bytes, pairs: list[tuple[bytes, bytes]]) -> None:
        """Raises WrongDomain."""
        try:
            if len(pairs) > MAX_ENTRIES:
                raise TooLarge(f"{MAX_ENTRIES} headers")
            charges = taking(self.domain(domain).matches(pairs), 1)
        except Denied:
            check.answer(DENIAL, "")
        except TooLarge as what:
            check.answer(too_large(what), "")
        else:
            check.engine, check.max_delay_us = self.engine, self._max_delay_us
            if check.cannot_release:
                charges = without_slots(charges, check.cannot_release)
            self.engine.submit(check, charges)
