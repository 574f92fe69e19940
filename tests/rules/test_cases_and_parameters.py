"""Which case, account and path parameter a request meets."""

from random import Random

import pytest

from ratekeeper_server.rules.loader import load
from ratekeeper_server.rules.matching.matcher import pack_account
from ratekeeper_server.rules.problems import RulesError
from tests.rules.asking import matches, names

CASES = """cases: [
  {when: {plan: pro}, rate: 9/s}, {when: {plan: trial}, rate: 3/s, burst: 7},
  {when: {plan: [pro, trial]}, rate: 99/s, cost: 2}, {when: {path: /export}, cost: 5},
  {when: {path: /bulk}, rate: 50/s}]""".replace("\n", "")


def terms(rules, *pairs):
    [(limit, _)] = matches(rules, *pairs)
    return limit.count, limit.size, limit.fixed_cost


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        ([], (1, 1, 0)),
        (["plan=prro"], (1, 1, 0)),
        (["plan=pro"], (9, 9, 2)),
        (["plan=trial", "path=/export"], (3, 7, 2)),
        (["path=/export"], (1, 1, 5)),
        (["plan=pro", "plan=free"], (1, 1, 2)),
        (["plan=pro", "plan=trial"], (3, 3, 2)),
        (["path=/bulk"], (50, 50, 0)),
        (["path=/BULK"], (1, 1, 0)),
        (["path=/EXPORT"], (1, 1, 5)),
        (["path=/export/..%2fbulk"], (1, 1, 0)),
    ],
)
def test_each_setting_comes_from_its_first_case_or_in_doubt_the_strictest(domain, pairs, expected):
    assert terms(domain(CASES), *pairs) == expected


def test_no_repetition_gets_more_than_any_of_its_values_alone(domain):
    random, plans = Random(0), "abcd"
    for _ in range(40):
        settings = (f"rate: {random.randint(1, 9)}/s", f"cost: {random.randint(1, 9)}")
        cases = [
            f"{{when: {{plan: {random.sample(plans, 2)}}}, {random.choice(settings)}}}"
            for _ in range(4)
        ]
        rules = domain(f"cases: [{', '.join(cases)}]")
        sent = [f"plan={each}" for each in random.sample(plans, random.randint(2, 3))]
        count, _, cost = terms(rules, *sent)
        for alone in (terms(rules, each) for each in sent):
            assert count <= alone[0] and (cost or 1) >= (alone[2] or 1)


class Stored:
    def __init__(self, by_caller):
        self.packed = {caller: pack_account(pairs) for caller, pairs in by_caller.items()}

    def id_of(self, scope, caller):
        return caller


def test_stored_attributes_join_the_request_and_win(domain):
    rules = domain(f"per: org, {CASES}", head='accounts: {by: "header:X-Api-Key"}')
    stored = Stored(
        {
            b"k1": ((b"org", b"acme"), (b"plan", b"pro")),
            b"k2": ((b"org", b"acme"), (b"plan", b"pro")),
            b"k3": ((b"org", b"tiny"),),
        }
    )

    def charged(*pairs):
        sent = [tuple(each.encode().split(b"=", 1)) for each in pairs]
        (plan, subjects, _), _ = rules.match(sent, None, 1, True, stored)
        return [
            (limit.count, subject) for limit, subject in zip(plan.limits, subjects, strict=True)
        ]

    assert (
        charged("header:x-api-key=k1")
        == charged("header:X-API-KEY= k2", "org=x")
        == [(9, b"4:acme")]
    )
    assert charged("header:x-api-key=k9", "header:plan=pro", "path=/?plan=pro&org=acme") == [
        (1, b"0:")
    ]
    assert charged("header:x-api-key=k1,k3") == [(1, b"4:acme"), (1, b"4:tiny")]


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ((b"header:x-plan", b"pro"), "an end user could send"),
        ((b"Path", b"/"), "an end user could send"),
        ((b"day", b"32"), "`day`: `32` is not a day of the month"),
    ],
)
def test_what_an_account_may_not_hold(write, pair, message):
    limit = "{name: a, rate: 1/month, algorithm: fixed_window, starts: day}"
    rules = load([write(f"{{domain: d, accounts: {{by: key}}, limits: [{limit}]}}")]).domains[b"d"]

    with pytest.raises(ValueError, match=message):
        rules.accounts.checked([pair])


@pytest.mark.parametrize(
    ("path", "subjects"),
    [
        ("/users/kim/login", [b"3:kim"]),
        ("/USERS/%4Bim//login/?a=/b", [b"3:kim"]),
        ("/users/kim;x/login", [b"3:kim", b"5:kim;x"]),
        ("/users/a%2Fb/login", [b"5:a%2fb"]),
        ("/users/a/b/login", []),
        ("/users//login", []),
        ("/users/kim/login/more", []),
    ],
)
def test_a_parameter_is_one_segment(domain, path, subjects):
    rules = domain('when: {path: "/users/{name}/login"}, per: "param:name", ignore_case: true')

    assert [subject for _, subject in matches(rules, f"path={path}")] == subjects


def test_each_limit_takes_a_parameter_from_its_own_path(domain):
    rules = domain(
        'when: {path: "/{id}/*"}, per: "param:id"',
        'when: {path: "/shop/{id}"}, unless: {"param:id": free}, per: "param:id"',
    )

    assert [subject for _, subject in matches(rules, "path=/shop/7")] == [b"4:shop", b"1:7"]
    assert [subject for _, subject in rules.owned_by([(b"param:id", b"7")], "l1")] == [b"1:7"]


def test_a_parameter_in_unless_is_one_segment_too(domain):
    rules = domain('unless: {path: "/status/{part}"}')

    assert [names(rules, f"path=/status/{each}") for each in ("db", "db/x", "")] == [
        [],
        ["l0"],
        ["l0"],
    ]


@pytest.mark.parametrize(
    ("per", "warning"),
    [("jwt:sub", "does not derive `jwt:sub`"), ("param:name", "needs {name} in each path")],
)
def test_an_attribute_that_nothing_gives_gets_a_warning(write, per, warning):
    [found] = load(
        [write(f"domain: d\nlimits:\n  - {{name: a, rate: 1/s, per: '{per}'}}")]
    ).warnings

    assert found.line == 3 and warning in found.message


def per_parameter(write, paths):
    limit = f"name: a\n    rate: 1/s\n    when: {{path: {paths}}}\n    per: [host, 'param:nam']"
    return load([write(f"domain: d\nlimits:\n  - {limit}")])


def test_a_misspelt_parameter_in_per_is_an_error(write):
    with pytest.raises(RulesError) as raised:
        per_parameter(write, ["/users/{name}/login", "/teams/{team-id}", "/login"])

    [found] = raised.value.problems
    assert found.line == 6
    assert found.message == (
        "no path of this limit's `when` has {nam}, so all its callers would share one bucket; "
        "write `param:name` or `param:team-id`"
    )


@pytest.mark.parametrize("paths", [["/users/*"], ["/users/{user-id}"], ["/a/{nam}", "/b/{name}"]])
def test_a_parameter_only_gets_a_warning_if_a_release_took_it_or_some_path_has_it(write, paths):
    [found] = per_parameter(write, paths).warnings

    assert "needs {nam} in each path" in found.message


def test_a_start_day_that_an_end_user_chooses_gets_a_warning(write):
    limit = "{name: a, rate: 1/month, algorithm: fixed_window, starts: 'header:X-Day'}"
    [found] = load([write(f"domain: d\nlimits:\n  - {limit}")]).warnings

    assert "an end user can send `header:x-day`" in found.message


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (
            "rate: 5/m\ncases:\n- {when: {a: b}, rate: 9/m}\n- {when: {a: c}, rate: 9/h}",
            "7: all cases",
        ),
        ("rate: 5/month\ncases: [{when: {a: b}, rate: 9/30d}]", "5: all cases share one counter"),
        ("rate: 5/m\ncases: [{when: {a: b}}]", "5: a case needs a `rate`"),
        ("rate: 5/m\ncases: [{rate: 9/m}]", "5: `when` is missing"),
        ("rate: 5/m\ncases: [{when: {a: b}, concurrency: 1}]", "5: this limit has a `rate`"),
        (
            "rate: 5/m\nalgorithm: sliding_log\ncases: [{when: {a: b}, burst: 2}]",
            "6: `burst` does not",
        ),
        ("rate: 5/month\nstarts: day", "5: `starts` needs `algorithm: fixed_window`"),
        ("rate: 5/d\nalgorithm: fixed_window\nstarts: day", "6: `starts` needs"),
        ("rate: 5/month\nalgorithm: fixed_window\nstarts: 32", "6: `starts`: `32` is not a day"),
        ("concurrency: 5\ncount_on: 404", "5: `count_on` goes with `rate`"),
        ("rate: 5/m\ncount_on: 4x", "5: `count_on`: `4x` is not a status"),
        ("rate: 5/m\ncount_on: 401\nrefund_on: 2xx", "6: with `count_on` nothing is taken"),
        ("rate: 5/m\ncount_on: 4xx\nreset_on: 404", "6: a status is in both"),
        ("rate: 5/m\ncounts: usd\ncost: 1", "6: a limit takes a fixed `cost` or"),
        ("rate: 5/m\ncost: -1", "5: `cost`: `-1` is not a number"),
        ("rate: 5/m\ncost: 0.5", "5: `cost` must be a whole number"),
        ("rate: 5/m\ndecimals: 10", "5: `decimals` must be from 0 to 9"),
        ("rate: 0.25/m\ndecimals: 1", "4: `rate` must be within the limit's `decimals`"),
        ("rate: 1000000/m\ndecimals: 9", "4: `rate` is too large"),
        ("rate: 5/m\nblock_for: [1m, 15]", "5: `block_for`: `15` is not a duration"),
        ("rate: 5/m\nwhen: {path: '/*/{id}'}", "5: `path`: in `/*/{id}`, each {name}"),
    ],
)
def test_nonsense_gets_its_line_and_cause(write, lines, expected):
    path = write("domain: d\nlimits:\n  - name: a\n    " + lines.replace("\n", "\n    "))
    with pytest.raises(RulesError) as caught:
        load([path])

    assert f"{path}:{expected}" in str(caught.value)
