"""Shows that the checkers can fail, by running a copy of the server with a few lines changed."""

import shutil
from pathlib import Path

import ratekeeper_server
from chaos import standbys
from chaos.trial import Trial


def _break(trial: Trial, file: str, right: str, wrong: str, objection: str) -> None:
    """Change one line of the trial's copy of the server, which must draw this objection."""
    copy = trial.folder / "broken/ratekeeper_server"
    if not copy.exists():
        shutil.copytree(Path(ratekeeper_server.__file__).parent, copy)
    source = (copy / file).read_text()
    if source.count(right) != 1:
        raise RuntimeError(f"{file} no longer has exactly one `{right}`")
    (copy / file).write_text(source.replace(right, wrong))
    trial.env = {"PYTHONPATH": str(copy.parent)}
    trial.expected_objections.add(objection)


def _serve_broken_script(trial: Trial, right: str, wrong: str, objection: str) -> None:
    _break(trial, "lua/driver.lua", right, wrong, objection)
    trial.store()
    trial.serve()
    trial.load.wait_for_calls(400)  # for keys to fill


def off_by_one(trial: Trial) -> None:
    """control: a script that admits one too many"""
    right = "state.used + needs > limit.size"
    _serve_broken_script(trial, right, f"{right} + 1", "over-admitted")


def charges_refusals(trial: Trial) -> None:
    """control: a script that charges refused requests"""
    right, wrong = "(not denied or limit.count_denied)", "(not over or limit.count_denied)"
    _serve_broken_script(trial, right, wrong, "overcharged")


def careless_standby(trial: Trial) -> None:
    """control: a standby that grants one too many, forgets refusals, and reports its use twice"""
    share, amount = "limit.size // instances", "digest, amount, FORCE"
    _break(trial, "standby/shares.py", share, f"{share} + 1", "over its share")
    memory = "LATELY_SECONDS: Final = 600"
    _break(trial, "standby/refusals.py", memory, f"{memory} * 0", "passed a refusal")
    _break(trial, "standby/ledger.py", amount, "digest, 2 * amount, FORCE", "overcharged")
    standbys.local_restarted(trial)
