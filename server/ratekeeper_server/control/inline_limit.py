"""An inline limit as operators know it, and the buckets that they mean in it."""

from dataclasses import dataclass, field

from ratekeeper_server.control.route_paths import Fit, fit_of
from ratekeeper_server.model import INLINE, Limit
from ratekeeper_server.rules.inline import inline_subject, route_part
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
        """Return whether this is the limit's label, its own name, or its group, route or path."""
        limit = self.limit
        site = route_part(limit, "path"), *dict(limit.site[:1]).values()
        places = [text_of(each) for each in site if each]
        names = limit.label.removeprefix(INLINE), limit.name, *places
        return name.removeprefix(INLINE) in names

    def fit(self, url: str) -> Fit | None:
        """Return how a URL fits the limit's route, or None if it has no such route."""
        path = route_part(self.limit, "path")
        return None if path is None else fit_of(url, text_of(path))

    def buckets(self, pairs: list[Pair], is_named: bool) -> list[Bucket]:
        """Find the caller's buckets. Any of the site's attributes that are given must fit."""
        site = dict(self.limit.site)
        path = route_part(self.limit, "path")
        if any(name in site and v not in (site[name], path) for name, v in pairs):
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


def meant_by(name: str, limits: list[InlineLimit]) -> list[InlineLimit]:
    """Return the limits that an operator's word means, in the most exact sense that has any."""
    # A whole label means one limit, although it may be the name that several sites share.
    if found := (
        [each for each in limits if each.limit.label == name]
        or [each for each in limits if each.answers_to(name)]
        or [each for each in limits if route_part(each.limit, "name") == name.encode()]
    ):
        return found
    fits = [(fit, each) for each in limits if (fit := each.fit(name))]
    best = max((fit for fit, _ in fits), default=None)
    return [each for fit, each in fits if fit == best]
