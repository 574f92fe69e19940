"""`when` and `unless`, compiled so that a request meets only the conditions that it fulfils."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import chain
from typing import Any, Final

from ratekeeper_server.rules.values import spelling
from ratekeeper_server.rules.values.addresses import Network, Networks, network
from ratekeeper_server.rules.values.attributes import CLIENT_IP, AttributeReader, Attributes, Pairs
from ratekeeper_server.rules.values.patterns import Patterns
from ratekeeper_server.rules.values.templates import Template, Templates, template
from ratekeeper_server.text import quoted

type Choice = bytes | Network | Template
type Choices = frozenset[Choice]
"""Values, patterns, networks and templates, of which an attribute must match one."""
type When = dict[bytes, Choices]


def choices(name: bytes, texts: Iterable[str]) -> Choices:
    """Read an attribute's values from a rule file, spelt as in requests. Raises ValueError."""
    if name == CLIENT_IP:
        return frozenset(map(network, texts))
    return frozenset(value for text in texts for value in _spellings(name, text))


def _spellings(name: bytes, text: str) -> Sequence[Choice]:
    value = text.encode()
    if name in (b"method", b"host") and re.search(r"[,\s/|]", text):
        raise ValueError(f"{quoted(text)} is not one {name.decode()}; write several as [a, b]")
    if name == b"method":
        # Servers do the work of a GET for a HEAD.
        return [b"GET", b"HEAD"] if value.upper() == b"GET" else [value.upper()]
    if name == b"host":
        if not value.isascii():
            raise ValueError(f"write {quoted(text)} as browsers send it, in its xn-- form")
        return [spelling.host(value)]
    if name != b"path":
        return [value]
    if b"?" in value or b"#" in value:
        raise ValueError(f"{quoted(text)} has a query; match that with query:NAME")
    if not value.startswith((b"/", b"*")) or re.search(r"[,\s|]/", text):
        raise ValueError(f"{quoted(text)} must be one path, starting with / or *")
    if re.search(r"/(<[\w:]+>|:\w+)(/|$)", text):
        raise ValueError(f"{quoted(text)} has a route parameter; write it as {{name}}")
    path = spelling.path_readings(value)[0]
    if value.startswith(b"*"):
        path = path.removeprefix(b"/")  # The reading has added this slash.
    if b"{" in value and (with_parameters := template(path)):
        return [with_parameters]
    # Most servers take /login/ for /login.
    return [path] if path.endswith(b"*") else [path.rstrip(b"/"), path.rstrip(b"/") + b"/"]


type _Names = tuple[bytes, ...]

# Many servers ignore the case of these, so a `when` does. A condition that grants does not.
_LOOSE_SPELLINGS: Final = {
    b"path": spelling.folded,
    b"header:authorization": spelling.loose_credentials,
    b"header:proxy-authorization": spelling.loose_credentials,
}


class Listing:
    """The conditions that list some choice for some attribute.

    They are grouped by all the attributes that each names. Choices that the same conditions list
    share one listing, so that requests which differ only in such choices look alike.
    """

    __slots__ = ("by_names", "owner")

    def __init__(self, by_names: dict[_Names, frozenset[int]], owner: object) -> None:
        self.by_names = by_names
        self.owner = owner  # It tells the listings of a domain's indexes apart.


type Listings = dict[bytes, list[Sequence[Listing]]]
"""A request has, for each value of each attribute, the listings of the choices that it meets."""


class Lookup:
    """Finds the listings of the choices that a value of one attribute meets."""

    __slots__ = ("_exact", "_networks", "_patterns", "_respell", "_templates")

    def __init__(
        self, listings: dict[Choice, Listing], respell: Callable[[bytes], bytes] | None
    ) -> None:
        self._respell = respell
        self._exact: dict[bytes, Listing] = {}
        self._patterns: Patterns[Listing] | None = None
        self._templates: Templates[Listing] | None = None
        networks = []
        for choice, listing in listings.items():
            if isinstance(choice, tuple):
                networks.append((choice, listing))
            elif isinstance(choice, Template):
                self._templates = self._templates or Templates()
                self._templates.add(choice, listing)
            elif b"*" in choice:
                self._patterns = self._patterns or Patterns()
                self._patterns.add(choice, listing)
            else:
                self._exact[choice] = listing
        self._networks = Networks(networks) if networks else None

    def find(self, value: Any) -> Sequence[Listing]:
        """Find the listings of a value, which is a number for networks and otherwise bytes."""
        if self._networks:
            return self._networks.covering(value)
        if self._respell:
            value = self._respell(value)
        found = self._patterns.matching(value) if self._patterns else []
        if value in self._exact:
            found.append(self._exact[value])
        if self._templates:
            found += self._templates.matching(value)
        return found


class Index:
    """Finds the numbered conditions that hold, in a time that hardly depends on their number."""

    def __init__(self, conditions: Sequence[When], grants: bool) -> None:
        """`grants` says that meeting them favours a request, so they are read strictly."""
        self.mark = object()
        respellings = {} if grants else _LOOSE_SPELLINGS
        distinct: dict[_Names, _Names] = {}
        self._names = [distinct.setdefault(key, key) for key in map(tuple, map(sorted, conditions))]
        self._always = [number for number, names in enumerate(self._names) if not names]
        numbers: dict[bytes, dict[Choice, list[int]]] = {}
        for number, condition in enumerate(conditions):
            for name, options in condition.items():
                respell, by_choice = respellings.get(name), numbers.setdefault(name, {})
                for choice in options:
                    if respell and not isinstance(choice, tuple):
                        choice = (
                            respell(choice)
                            if isinstance(choice, bytes)
                            else choice.respelt(respell)
                        )
                    by_choice.setdefault(choice, []).append(number)
        self.lookups = {
            name: Lookup(self._listings(by_choice), respellings.get(name))
            for name, by_choice in numbers.items()
        }
        # Each group of names is filed under its rarest, so that a request meets few groups.
        uses = Counter(name for names in distinct for name in names)
        self._groups: dict[bytes, list[_Names]] = {}
        for names in filter(None, distinct):
            self._groups.setdefault(min(names, key=uses.__getitem__), []).append(names)

    def _listings[T](self, by_choice: dict[T, list[int]]) -> dict[T, Listing]:
        @cache
        def listing(numbers: tuple[int, ...]) -> Listing:
            by_names: dict[_Names, list[int]] = {}
            for number in numbers:
                by_names.setdefault(self._names[number], []).append(number)
            return Listing({names: frozenset(each) for names, each in by_names.items()}, self.mark)

        return {choice: listing(tuple(dict.fromkeys(each))) for choice, each in by_choice.items()}

    def listings(self, attributes: Attributes) -> Listings:
        return {
            name: [self.lookups[name].find(seen) for _, seen, _ in values]
            for name, values in attributes.items()
            if name in self.lookups
        }

    def met_by_any(self, listings: Listings) -> list[int]:
        """Return, in order, the conditions that hold for some value of each of their attributes."""
        found = self._always.copy()
        distinct = {name: set(chain(*values)) for name, values in listings.items()}
        for name in distinct:
            for names in self._groups.get(name, ()):
                columns = [
                    [each.by_names[names] for each in distinct.get(n, ()) if names in each.by_names]
                    for n in names
                ]
                # An intersection takes the time of its smaller side, so the smallest goes first.
                columns.sort(key=lambda column: sum(map(len, column)))
                met = frozenset[int]().union(*columns[0])
                for column in columns[1:]:
                    met = frozenset().union(*[met & numbers for numbers in column])
                found += met
        return sorted(found)

    def _meeting(self, number: int, listings: Listings, name: bytes) -> list[bool]:
        """Return whether each value of an attribute meets a condition."""
        names = self._names[number]
        return [
            any(number in each.by_names.get(names, ()) for each in value)
            for value in listings.get(name, ())
        ]

    def is_met_by_any(self, number: int, listings: Listings) -> bool:
        return all(any(self._meeting(number, listings, name)) for name in self._names[number])

    def is_met_by_all(self, number: int, listings: Listings) -> bool:
        """Return whether a condition holds for every value of each of its attributes."""
        return all(
            name in listings and all(self._meeting(number, listings, name))
            for name in self._names[number]
        )

    def is_possible(self, number: int, listings: Listings) -> bool:
        """Return whether a condition could hold, if more attributes were given."""
        given = (name for name in self._names[number] if name in listings)
        return all(any(self._meeting(number, listings, name)) for name in given)


def holds(when: When, attributes: Attributes, grants: bool = False) -> bool:
    """Judge one condition on its own. This is too slow for serving requests."""
    index = Index([when], grants)
    listings = index.listings(attributes)
    return index.is_met_by_all(0, listings) if grants else bool(index.met_by_any(listings))


class Privilege:
    """One condition that favours a request, with the reader of its attributes."""

    def __init__(self, when: When) -> None:
        self.when = when
        self._reader, self._index = AttributeReader(when), Index([when], grants=True)

    def is_met(self, pairs: Pairs) -> bool:
        return self._index.is_met_by_all(0, self._index.listings(self._reader.read(pairs)))
