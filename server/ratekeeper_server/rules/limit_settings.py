"""The settings that say how much a limit allows."""

from math import ceil
from typing import Annotated, Any, Final

from ratekeeper_server.model import Algorithm, Limit
from ratekeeper_server.rules.quantities import Rate
from ratekeeper_server.rules.spec import BadKey, Count, DurationUs, RateText, Spec, one_of

RATE_ALGORITHMS: Final = [each.name for each in Algorithm if each is not Algorithm.semaphore]


class LimitSettings(Spec):
    rate: RateText | None = None
    """Such as 100/m, 20/10s or 5 per minute. 0/s refuses all."""
    algorithm: Annotated[str, one_of(RATE_ALGORITHMS)] | None = None
    """How the rate is kept. The default is token_bucket."""
    burst: Count | None = None
    """The size of a token bucket. The default is the rate's count."""
    concurrency: Count | None = None
    """How many slots may be held at once."""
    lease: DurationUs | None = None
    """How long a silent holder keeps a slot."""
    count_denied: bool = False
    """Whether refused attempts count too."""

    def stated_rate(self) -> Rate | None:
        return self.rate

    def chosen_algorithm(self) -> Algorithm:
        return Algorithm[self.algorithm or "token_bucket"]

    def check_settings(self) -> None:
        rate = self.stated_rate()
        if self.concurrency is not None:
            if rate:
                raise BadKey("concurrency", "a limit has a rate or `concurrency`; write two limits")
            for key in ("algorithm", "burst", "count_denied"):
                if getattr(self, key):
                    raise BadKey(key, f"`{key}` goes with `rate`, not with `concurrency`")
        elif not rate:
            raise BadKey("rate", "a limit needs `rate` or `concurrency`")
        elif self.lease:
            raise BadKey("lease", "`lease` goes with `concurrency`, not with `rate`")
        elif self.chosen_algorithm() is Algorithm.token_bucket:
            if self.burst == 0 and rate.count:
                raise BadKey("burst", "a bucket of size 0 refuses all; for no bursts, write 1")
            if self.burst and not rate.count:
                raise BadKey("burst", "a rate of 0 refuses all; remove `burst`")
        elif self.burst is not None:
            raise BadKey("burst", f"`burst` does not apply to {self.algorithm}")
        elif rate.count.denominator != 1:
            raise BadKey("rate", "a window holds a whole number; for 1.5/s, write 3/2s")

    def compile(self, counter: bytes, peer: bool = False, **fields: Any) -> Limit:
        rate = self.stated_rate()
        if rate is None:
            return Limit(
                counter=counter,
                algorithm=Algorithm.semaphore,
                size=self.concurrency or 0,
                lease_us=self.lease or 0,
                **fields,
            )
        return Limit(
            counter=counter,
            algorithm=self.chosen_algorithm(),
            size=self.burst or ceil(rate.count),
            count=rate.count.numerator,
            period_us=rate.period_us * rate.count.denominator,
            count_denied=self.count_denied or peer,
            peer=peer,
            **fields,
        )
