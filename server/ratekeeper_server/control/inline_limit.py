"""An inline limit as operators know it, and the buckets that they mean in it."""

from dataclasses import dataclass, field

from ratekeeper_server.model import INLINE, Limit
from ratekeeper_server.rules.inline import inline_subject
from ratekeeper_server.rules.matching.matcher import Bucket
from ratekeeper_server.rules.values import django_keys
from ratekeeper_server.rules.values.attributes import Pair
from ratekeeper_server.rules.values.django_keys import KEY
from ratekeeper_server.text import text_of


@dataclass
class InlineLimit:
    """All the uses of one limit that have the same terms and the same attributes."""

    limit: Limit
    per: tuple[bytes, ...]  # These attributes name the caller, so the site's are not among them.
    last_used: float
    is_repeated: bool = False
    forms: dict[str, str] = field(default_factory=dict)  # `django_keys.spellings` takes these.

    @property
    def is_view(self) -> bool:
        """Whether Django's decorator has brought it."""
        return bool(self.limit.site) and self.per == (KEY,)

    def answers_to(self, name: str) -> bool:
        """A limit is named by its label, its own name, or its group, route or path."""
        limit = self.limit
        place = text_of(limit.site[0][1]) if limit.site else limit.name
        names = limit.label.removeprefix(INLINE), limit.name, place, _path(place, limit)
        return name.removeprefix(INLINE) in names

    def buckets(self, pairs: list[Pair], is_named: bool) -> list[Bucket]:
        """Find the caller's buckets. Any of the site's attributes that are given must fit."""
        site = dict(self.limit.site)
        for name, value in pairs:
            own = text_of(site.get(name, value))
            if text_of(value) not in (own, _path(own, self.limit)):
                return []
        if self.is_view:
            values = [v for name, v in pairs if name == KEY or django_keys.is_other_name(name)]
            keys = (key for v in values for key in django_keys.spellings(v, self.forms, is_named))
            callers = [[(KEY, key)] for key in dict.fromkeys(keys)]
        else:
            given = sorted(pair for pair in pairs if pair[0] in self.per)
            is_meant = bool(given) if pairs else is_named
            callers = [given] if is_meant and tuple(name for name, _ in given) == self.per else []
        return [(self.limit, inline_subject([*each, *self.limit.site])) for each in callers]


def _path(place: str, limit: Limit) -> str:
    """Return a route without its function, which an operator seldom knows."""
    return place.partition(" ")[0] if limit.site and place.startswith("/") else place
