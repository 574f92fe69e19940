"""The `key` of Django's decorator: a user's id, an address's network, or any other text.

The decorator does not say which kind of key it has, so only a value's form tells them apart.
"""

import re
from collections.abc import Mapping
from typing import Final

from ratekeeper_server.rules.values.addresses import IPV4, UNKNOWN, address, address_text, network

KEY: Final = b"key"
TEXT: Final = ""
ADDRESS: Final = "address"  # A key such as header:x-real-ip has an address without a mask.

_USUAL_MASKS: Final = {"ipv4": 32, "ipv6": 64}
_ADDRESS_LIKE: Final = re.compile(
    rb"(?i)([0-9a-f]{0,4}[.:][0-9a-f.:]{1,44})(?:/([1-9]?\d|1[01]\d|12[0-8]))?"
)
_OTHER_NAMES: Final = re.compile(rb"user|ip|client_ip|(get|post|header):.+")


def form_of(key: bytes) -> str:
    """Return TEXT, ADDRESS, or a network's family and mask, such as `ipv4/24`."""
    found = _ADDRESS_LIKE.fullmatch(key)
    if not found or (number := address(found[1])) == UNKNOWN:
        return TEXT
    if not found[2]:
        return ADDRESS
    return TEXT if number >= IPV4 and int(found[2]) > 32 else f"{_family(number)}/{int(found[2])}"


def is_other_name(name: bytes) -> bool:
    """Return whether an operator may write this attribute in place of `key`."""
    return bool(_OTHER_NAMES.fullmatch(name))


def spellings(value: bytes, forms: Mapping[str, str], is_named: bool) -> list[bytes]:
    """Return the keys that a value has in a view. `forms` has its latest form of each family.

    A view whose keys have never had the value's form is left out, unless the operator named it.
    """
    family = form_of(value).partition("/")[0]
    has_networks = not forms.keys().isdisjoint(_USUAL_MASKS)
    if family != ADDRESS:
        return [value] if is_named or family in forms else []
    keys = [value] if ADDRESS in forms else []
    if has_networks or (is_named and not keys):
        number = address(value)
        family = _family(number)
        mask = forms.get(family, "").partition("/")[2] or _USUAL_MASKS[family]
        first, _ = network(f"{address_text(number)}/{mask}")
        keys.append(f"{address_text(first)}/{mask}".encode())
    return keys


def _family(number: int) -> str:
    return "ipv4" if number >= IPV4 else "ipv6"
