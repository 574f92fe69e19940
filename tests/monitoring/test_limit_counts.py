"""Reports stay bounded however many limits are active, and still lose no count."""

from collections import Counter

from ratekeeper_server.limiter.tally import Row
from ratekeeper_server.model import Algorithm, Limit
from ratekeeper_server.monitoring.limit_counts import LimitCounts


def test_each_of_many_busy_limits_has_its_turn_and_keeps_its_counts():
    row = Row(Limit(counter=b"", algorithm=Algorithm.token_bucket, size=1))
    counts, reported = LimitCounts(), Counter()

    def report():
        rows = counts.take()
        assert len(rows) <= 500
        reported.update({label: allowed for _, label, allowed, _, _ in rows})

    for _ in range(7):
        for number in range(2000):
            row.allowed = 1000 if number < 200 else 1
            counts.add(("test", str(number)), row)
        report()
    assert len(reported) == 2000

    while counts:
        report()
    assert Counter(reported.values()) == {7000: 200, 7: 1800}
