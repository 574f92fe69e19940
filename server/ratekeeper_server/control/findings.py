"""What a judgement of health is made of, and what Redis's errors mean for an operator."""

import re
from typing import Final, Literal, NamedTuple

type Level = Literal["ok", "warning", "problem"]


class Finding(NamedTuple):
    """One thing that has been checked, with its fix if it is wrong."""

    check: str
    level: Level
    finding: str
    fix: str = ""
    flag: str = ""  # The dashboard puts these few words beside each of the `instances`.
    instances: tuple[str, ...] = ()

    def public(self) -> dict[str, str]:
        """Return the fields that the admin API documents."""
        return {"check": self.check, "level": self.level, "finding": self.finding, "fix": self.fix}


class Cause(NamedTuple):
    """Why Redis gives no verdicts, in a few words, and what to do about it."""

    summary: str
    fix: str


ROOM_FIX: Final = "raise maxmemory, or add shards"

# redis-py drops the code from the start of some errors, so the patterns also match their words.
_CAUSES: Final = {
    r"\bOOM\b|used memory >": Cause("Redis is full", ROOM_FIX),
    r"READONLY|read.?only replica|MASTERDOWN": Cause(
        "Redis is read-only", "point --redis at the primary, or at its sentinels"
    ),
    r"NOREPLICAS|good replicas": Cause(
        "Redis has fewer replicas than min-replicas-to-write",
        "bring its replicas back, or CONFIG SET min-replicas-to-write 0",
    ),
    r"MISCONF": Cause("Redis cannot write to its disk", "free or mend the disk; its log says why"),
    r"CROSSSLOT|same slot|ignores hash tags": Cause(
        "Redis has several shards behind one address",
        "have it place keys by their {hash tags}, or use one shard; see docs/redis.md",
    ),
    r"NOPERM|permission": Cause(
        "Redis's user lacks a right", "give the user the ACL in docs/redis.md"
    ),
    r"credentials (in|from) ": Cause(
        "the file of credentials is stale, missing or empty",
        "renew the file that auth_file names; it is read again without a restart",
    ),
    r"credentials|WRONGPASS|NOAUTH": Cause(
        "Redis refuses the password", "give --redis the user and password that Redis has now"
    ),
    r"cannot run Ratekeeper": Cause("this server cannot run the script", "use Redis or Valkey"),
    r"needs Redis": Cause("Redis is too old", "upgrade Redis"),
    r"not been read": Cause(
        "the overrides and accounts are unread", "wait; if this lasts, the log says why"
    ),
    r"too many requests|in time": Cause(
        "Redis is too slow", "look at the CPU of Redis and of the instances, and at the network"
    ),
}
_AWAY: Final = Cause(
    "Redis is away", "check that Redis is running, and the address and TLS options in --redis"
)


def cause_of(error: str) -> Cause:
    """Return the meaning of an error from Redis, or from the way to it."""
    return next((cause for words, cause in _CAUSES.items() if re.search(words, error)), _AWAY)


def failure(check: str, error: object, effect: str = "") -> Finding:
    """Return the problem that an error from Redis stands for."""
    summary, fix = cause_of(str(error))
    text = f"{summary}, so {effect}" if effect else summary
    return Finding(check, "problem", f"{text} ({_plain(error)})", fix, summary)


def explained(error: object) -> str:
    """Word an error from Redis for an operator whose command has failed."""
    cause = cause_of(str(error))
    if cause is _AWAY:  # This may be any error, so no cause is claimed.
        return f"Redis could not do it: {_plain(error)}"
    return f"Redis could not do it: {cause.summary} ({_plain(error)}); to fix that, {cause.fix}"


def _plain(error: object) -> str:
    """Leave out the place in our script, which Redis adds and which tells an operator nothing."""
    return re.sub(r" script: \w+, on @user_script:\d+", "", str(error)).rstrip(".")
