"""Loading and checking, without a server."""

import subprocess
from fractions import Fraction
from random import Random
from re import escape, fullmatch

import pytest

from harness.servers import RATEKEEPER
from ratekeeper_server.rules.files.quantities import rate
from ratekeeper_server.rules.loader import load
from ratekeeper_server.rules.problems import RulesError
from ratekeeper_server.rules.values.patterns import Patterns

CLEAN = """\
domain: café
descriptors:
  - key: user
    rate_limit:
      unit: minute
      requests_per_unit: 5
"""


def limits_of(rules):
    return [
        (
            name.decode(),
            limit.algorithm.name,
            limit.size,
            limit.period_us // 10**6,
            limit.count_denied,
        )
        for name, domain in rules.domains.items()
        for limit in domain.limits
    ]


def problem(path):
    with pytest.raises(RulesError) as caught:
        load([path])
    return str(caught.value).removeprefix(f"{path}:")


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        f"---\n{CLEAN}---\n",
        CLEAN.replace("minute", "Minute").replace("5", '"5"'),
        CLEAN.replace("unit: minute", "<<: &per-minute {unit: minute, requests_per_unit: 9}"),
        CLEAN.replace("      requests", "    rate_limit:\n      requests"),
        CLEAN + "  - {key: b, rate_limit: {unlimited: true, unit: none}, metadata: {a: 0x_}}",
        CLEAN + "      name:\n    value: ~\n    descriptors:\n",
        '{"domain": "café", "descriptors": [{"key": "user", "rate_limit": '
        '{"unit": "MINUTE", "requests_per_unit": 5}}]}',
    ],
    ids=range(10),
)
def test_files_as_people_save_them(write, saved):
    assert limits_of(load([write(saved)])) == [("café", "fixed_window", 5, 60, True)]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("rate: 100/m", ("token_bucket", 100, 60, False)),
        ("rate: 100/m, burst: 20, count_denied: yes", ("token_bucket", 20, 60, True)),
        ("rate: 1.5/s", ("token_bucket", 2, 2, False)),
        ("rate: 0/s", ("token_bucket", 0, 1, False)),
        ("rate: 5/m, algorithm: Sliding-Log", ("sliding_log", 5, 60, False)),
        ("unit: hour, requests_per_unit: 9, count_denied: false", ("fixed_window", 9, 3600, False)),
        ("unit: hour, requests_per_unit: 9, burst: 3", ("token_bucket", 3, 3600, False)),
        ("concurrency: 4, lease: 1m30s", ("semaphore", 4, 0, False)),
    ],
)
def test_our_settings_in_a_rate_limit_block(write, settings, expected):
    path = write(f"{{domain: d, descriptors: [{{key: k, rate_limit: {{{settings}}}}}]}}")

    assert limits_of(load([path])) == [("d", *expected)]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (
            "requests_per_unit",
            "requests_per_minute",
            "6: unknown key `requests_per_minute`; did you mean `requests_per_unit`?",
        ),
        ("minute", "minutes", "5: `unit`: unknown value `minutes`; did you mean `minute`?"),
        ("      unit: minute\n", "", "5: `unit` is missing"),
        (": 5", ": -5", "6: `requests_per_unit`: `-5` is not a number"),
        (": 5", ": 4294967296", "6: `requests_per_unit`: `4294967296` must be a whole number"),
        (": 5", ": 1.000", "6: `requests_per_unit`: `1.000` could mean thousands or a fraction"),
        (": 5", ": [5]", "6: `requests_per_unit` must be a single value"),
        (": 5", ": 5\n      unlimited: true", "7: an unlimited rule takes no `unit`"),
        (": 5", ": 5\n      rate: 5/m", "7: give `rate`, or `unit`"),
        (": 5", ": 5\n      concurrency: 1", "7: a limit has a rate or `concurrency`"),
        (": 5", ": 5\n      lease: 5s", "7: `lease` goes with `concurrency`"),
        (
            ": 5",
            ": 5\n      name: a\n      replaces: [{name: a}]",
            "8: a limit cannot replace its own",
        ),
        (": 5", ": 5\n      replaces: [a]", "7: each item of `replaces` must be a mapping"),
        (": 5", ": 5\n  - key: user", "7: the key `user` with no value is here twice"),
        (": 5", ": 5\n    share_threshold: true", "7: `share_threshold` needs a `value` with a *"),
        (": 5", ": 5\n    shadow_mode: maybe", "7: `shadow_mode` must be true or false"),
        (": 5", ": 5\n    value: *.png", "7: not valid YAML"),
        ("key: user", "key: ''", "3: `key` must not be empty"),
        ("- key", "  key", "2: `descriptors` must be a list"),
        ("      unit", "\tunit", "5: not valid YAML"),
        ("domain", '"\\e[2Jdomain"', "1: `domain` is missing"),
        ("domain", "```yaml\ndomain", "1: not valid YAML"),
        (CLEAN, "# nothing yet", "1: the file is empty"),
    ],
)
def test_a_mistake_gets_its_line_and_cause(write, old, new, expected):
    message = problem(write(CLEAN.replace(old, new)))

    assert message.startswith(expected)
    assert "\x1b" not in message


def test_a_legacy_encoding_is_named(write):
    assert problem(write(CLEAN.encode("cp1252"))).endswith("save the file as UTF-8")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: " + "[" * 100_000, "nest"),
        ("a: " + "[" * 65 + "]" * 65, "nested more than 64 levels"),
        (
            "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)),
            "nested more",
        ),
        (
            "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "1,000,000 values",
        ),
        ("a: &a [*a]", "no anchor `a`"),
        ("#" * (16 * 2**20 + 1), "larger than 16 MiB"),
    ],
    ids=range(6),
)
def test_a_file_past_a_limit_is_refused(write, text, cause):
    assert cause in problem(write(text))


def test_what_the_peer_passes_over_gets_a_warning(write):
    rules = load([write(CLEAN + "      shadow_mode: true\n      requests_per_unit: 6\n")])

    assert [(each.line, each.message) for each in rules.warnings] == [
        (7, "`shadow_mode` has no effect at this level"),
        (8, "`requests_per_unit` is already set on line 6"),
    ]
    [limit] = rules.domains["café".encode()].limits
    assert (limit.shadow, limit.size) == (False, 6)


def test_folders(write, tmp_path):
    first = write("domain: a", "a.yaml")
    for name in "deep/b.YML", ".hidden.yaml", "a.yaml~", "README.md", "unclear":
        write(f"domain: {name}", name)
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    rules = load([tmp_path, first])

    assert list(rules.domains) == [b"a", b"deep/b.YML"]
    assert [each.file for each in rules.warnings] == [str(tmp_path / "unclear")]

    write("domain: a", "c.yaml")
    assert f"the domain `a` is also in {first}:1" in problem(tmp_path)
    assert "No such file" in problem(tmp_path / "missing.yaml")


def test_validate(write):
    def validate(text):
        result = subprocess.run(
            [RATEKEEPER, "validate", write(text)], capture_output=True, text=True
        )
        return result.returncode, (result.stdout + result.stderr).split("/")[-1]

    assert validate(CLEAN) == (0, "OK: 1 limit in 1 domain\n")
    assert validate(CLEAN + "limts:") == (
        1,
        "rules.yaml:7: unknown key `limts`; use one of domain, descriptors, on_failure\n",
    )


@pytest.mark.parametrize(
    ("text", "count", "seconds"),
    [
        ("100/m", 100, 60),
        ("20/10s", 20, 10),
        ("1r/s", 1, 1),
        ("5 per minute", 5, 60),
        (" 100 / Minute ", 100, 60),
        ("10,000/day", 10_000, 86_400),
        ("1_000 requests per 1h30m", 1000, 5400),
        ("1.5/s", Fraction(3, 2), 1),
        ("0.125/s", Fraction(1, 8), 1),
        ("1/year", 1, 365 * 86_400),
        ("3/1.5 hours", 3, 5400),
    ],
)
def test_rates(text, count, seconds):
    assert (rate(text).count, rate(text).period_us) == (count, seconds * 10**6)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("100", "not a rate"),
        ("100/60", "with a unit"),
        ("100/M", "minute or month"),
        ("100/minit", "did you mean `minute`"),
        ("1,5/s", "not a number"),
        ("10.000/day", "thousands or a fraction"),
        ("-1/s", "not a number"),
        ("1/0s", "from 1 ms to 5 years"),
        ("1/6y", "from 1 ms to 5 years"),
        ("9" * 20 + "/s", "count above"),
        ("5/m x", "unknown unit `x`"),
    ],
)
def test_bad_rates(text, cause):
    with pytest.raises(ValueError, match=cause):
        rate(text)


def test_patterns_agree_with_regular_expressions():
    random = Random(0)
    patterns = {"".join(random.choices("ab*", k=random.randint(1, 6))) for _ in range(300)}
    patterns = {each for each in patterns if "*" in each}
    index = Patterns()
    for pattern in patterns:
        index.add(pattern.encode(), pattern)

    for _ in range(200):
        text = "".join(random.choices("ab", k=random.randint(0, 7)))
        expected = {each for each in patterns if fullmatch(escape(each).replace(r"\*", ".*"), text)}
        assert sorted(index.matching(text.encode())) == sorted(expected)
