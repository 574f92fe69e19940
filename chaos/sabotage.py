"""Shows that the checker can fail, by running a copy of the server with one line of Lua changed."""

import shutil
from pathlib import Path

import ratekeeper_server
from chaos.trial import Trial


def _serve_broken(trial: Trial, right: str, wrong: str) -> None:
    copy = trial.folder / "broken/ratekeeper_server"
    shutil.copytree(Path(ratekeeper_server.__file__).parent, copy)
    driver = copy / "lua/driver.lua"
    source = driver.read_text()
    if source.count(right) != 1:
        raise RuntimeError(f"lua/driver.lua no longer has exactly one `{right}`")
    driver.write_text(source.replace(right, wrong))
    trial.is_sabotaged = True
    trial.store()
    trial.serve(env={"PYTHONPATH": str(copy.parent)})
    trial.load.wait_for_calls(400)  # for keys to fill


def off_by_one(trial: Trial) -> None:
    """control: a script that admits one too many"""
    _serve_broken(trial, "state.used + needs > limit.size", "state.used + needs > limit.size + 1")


def charges_refusals(trial: Trial) -> None:
    """control: a script that charges refused requests"""
    _serve_broken(trial, "(not denied or limit.count_denied)", "(not over or limit.count_denied)")
