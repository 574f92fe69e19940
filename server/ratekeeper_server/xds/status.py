"""How things stand with the control plane, in a file that every worker can read."""

import json
import os
from pathlib import Path
from typing import Final, NamedTuple

_NAME: Final = ".status"  # A hidden file is not taken for rules.


class Status(NamedTuple):
    """What the process that follows the control plane last found."""

    address: str
    has_rules: bool = False
    version: str = ""  # The rules in force have this version at the control plane.
    outage: str = ""  # If the control plane is away, this says why.
    rejection: str = ""  # If its newest rules are bad, this says why.

    def write(self, folder: Path) -> None:
        draft = folder / f"{_NAME}.new"
        draft.write_text(json.dumps(self))
        os.replace(draft, folder / _NAME)

    @classmethod
    def read(cls, folder: Path) -> Status:
        return cls(*json.loads((folder / _NAME).read_text()))
