"""Earlier releases, taken from this repository's history."""

import io
import os
import subprocess
import tarfile
from pathlib import Path

from harness.processes import ROOT

FORMAT_1 = "0a54cd1"


def release(commit: str, folder: Path) -> dict[str, str]:
    """Unpack a commit, and return the variables with which `ratekeeper` runs its code."""
    command = ["git", "-C", str(ROOT), "archive", commit, "client", "server", "lua", "examples"]
    archive = subprocess.run(command, capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder / commit, filter="data")
    return {
        "PYTHONPATH": os.pathsep.join(str(folder / commit / each) for each in ("client", "server"))
    }
