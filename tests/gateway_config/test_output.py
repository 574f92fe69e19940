"""What `ratekeeper gateway` prints, and what it says that it cannot derive."""

import pytest
import yaml

from harness.processes import ROOT
from ratekeeper_server.gateway_config.yaml_text import scalar
from tests.docs import code_blocks
from tests.gateway_config.printed import manager_of, printed

SHOP = ROOT / "examples/rules/shop.yaml"


@pytest.fixture
def limits(write):
    def limits(settings, top=""):
        return write(f"domain: shop\n{top}\nlimits: [{{name: one, {settings}}}]")

    return limits


def manager_for(*arguments):
    return manager_of(yaml.safe_load(printed("envoy", *arguments)[0]))


def keys_sent(manager):
    """Return each descriptor's keys, with a space between them."""
    return [
        " ".join(
            action.get("descriptor_key") or action.get("name") or kind
            for each in descriptor["actions"]
            for kind, action in each.items()
        )
        for descriptor in manager["http_filters"][1]["typed_config"].get("rate_limits", [])
    ]


def test_the_example_is_what_make_generated_writes():
    folder = ROOT / "examples/envoy"

    assert printed("envoy", folder / "rules.yaml") == ((folder / "envoy.yaml").read_text(), "")


@pytest.mark.parametrize("rules", [SHOP, ROOT / "examples/login/rules.yaml"])
def test_the_example_also_serves_the_rules_that_the_docs_use_it_with(rules):
    example = manager_for(ROOT / "examples/envoy/rules.yaml")

    assert {*" ".join(keys_sent(manager_for(rules))).split()} < {
        *" ".join(keys_sent(example)).split()
    }


REPORT = "ratekeeper.lease ratekeeper.status ratekeeper.cost"


@pytest.mark.parametrize(
    ("settings", "top", "keys"),
    [
        ("rate: 1/s", "", ["ratekeeper.request"]),
        (
            "rate: 1/s, when: {'cookie:a': x, 'cookie:b': x}",
            "",
            ["header:cookie", "ratekeeper.request"],
        ),
        ("rate: 1/s, when: {'query:a': x}", "", ["path"]),
        ("rate: 1/s, per: 'header:X-A'", "", ["remote_address", "header:x-a", "method"]),
        ("rate: 1/s", "accounts: {by: 'header:K'}", ["header:k", "ratekeeper.request"]),
        ("rate: 1/s, per: client_ip", "trusted_proxies: [10.0.0.0/8]", ["client_ip"]),
        ("concurrency: 1", "", ["ratekeeper.request", "ratekeeper.lease"]),
        ("rate: 1/s, counts: usd", "", ["ratekeeper.request", REPORT]),
        ("rate: 1/s, reset_on: 2xx", "", ["ratekeeper.request", REPORT]),
    ],
)
def test_only_what_the_rules_read_is_sent(limits, settings, top, keys):
    assert keys_sent(manager_for(limits(settings, top))) == keys


@pytest.mark.parametrize(
    ("settings", "top", "statuses"),
    [
        ("rate: 1/s, response: drop", "access: [{exempt: 10.0.0.1}]", []),
        ("rate: 1/s, response: 418", "access: [{deny: 10.0.0.1}]", [403, 418]),
        ("rate: 1/s", "on_failure: deny", [503]),
        ("concurrency: 9, reserve: {share: 20%, when: {method: POST}}", "", [503]),
    ],
)
def test_only_the_statuses_that_can_come_are_mapped(limits, settings, top, statuses):
    mappers = manager_for(limits(settings, top)).get("local_reply_config", {}).get("mappers", [])

    assert [each["status_code"] for each in mappers] == statuses


@pytest.mark.parametrize("kind", ["envoy", "istio"])
@pytest.mark.parametrize(
    ("settings", "top", "options", "note"),
    [
        ("rate: 1/s, per: user", "", [], "Supply it with --attribute user=SOURCE"),
        ("rate: 1/s, per: org", "accounts: {by: 'header:K'}", [], "from callers' accounts"),
        ("rate: 1/s", "accounts: {by: user}", [], "--attribute user=SOURCE"),
        ("rate: 1/s, response: drop", "", [], "`one` will answer 429"),
        ("rate: 1/s", "", ["--attribute", "usr=host"], "`usr` is not used"),
    ],
)
def test_a_gap_is_a_warning_and_a_comment(limits, kind, settings, top, options, note):
    text, warnings = printed(kind, limits(settings, top), *options)

    assert note in warnings
    assert note in text.replace("\n# ", " ")


def test_descriptors_are_derived_once_and_the_rest_are_named(write):
    rules = write("""
        domain: edge
        descriptors:
          - {key: remote_address, rate_limit: &limit {unit: day, requests_per_unit: 1}}
          - {key: remote_address, value: 10.0.0.1, rate_limit: *limit}
          - key: generic_key
            value: slow
            descriptors:
              - {key: remote_address, rate_limit: *limit}
              - {key: user, rate_limit: *limit}
    """)
    derived = ["remote_address", "generic_key remote_address"]

    assert keys_sent(manager_for(rules)) == derived
    assert "not send the descriptor `generic_key, user`" in printed("envoy", rules)[1]
    supplied = manager_for(rules, "--attribute", "user=metadata:jwt/claims/sub")
    assert keys_sent(supplied) == [*derived, "generic_key user"]


def test_the_option_for_a_verified_claim_adds_what_the_docs_say(limits):
    [action] = code_blocks("docs/gateway-reference.md", "yaml")
    option = "--attribute=user=header:x-verified-user"
    _, rate_limit, *_ = manager_for(limits("rate: 1/s, per: user"), option)["http_filters"]

    assert rate_limit["typed_config"]["rate_limits"][-1:] == yaml.safe_load(action)


def test_an_attribute_can_come_from_a_filters_metadata(limits):
    option = "--attribute=user=metadata:my.filter/who/name"
    _, rate_limit, *_ = manager_for(limits("rate: 1/s, per: user"), option)["http_filters"]

    place = {"key": "my.filter", "path": [{"key": "who"}, {"key": "name"}]}
    action = {"metadata": {"descriptor_key": "user", "metadata_key": place}}
    assert rate_limit["typed_config"]["rate_limits"][-1] == {"actions": [action]}


def test_without_a_descriptor_the_routes_keep_their_own(write):
    rules = write("domain: edge\ndescriptors: [{key: pool, rate_limit: {concurrency: 1}}]")

    assert keys_sent(manager_for(rules)) == []
    routes, lease = printed("envoy", rules)[1].splitlines()[1:]
    assert "only your routes'" in routes
    assert "`ratekeeper.lease`" in lease


@pytest.mark.parametrize(
    "text",
    ["no", "null", "010", "1e3", "a: b #c", '"\\', "a\n- b", "\x85\u2028\x1b", "é🙂", "$x", ""],
)
def test_any_text_stays_text(text):
    assert yaml.safe_load(f"- {scalar(text)}\n- [{scalar(text)}]") == [text, [text]]


def test_a_note_cannot_leave_its_comment(write):
    rules = write('domain: edge\ndescriptors: [{key: "a\\nb: c", rate_limit: {rate: 1/s}}]')

    assert list(yaml.safe_load(printed("envoy", rules)[0])) == ["static_resources"]


def test_the_options_choose_istios_proxies():
    options = "--sidecar --namespace 123 --selector app=on --selector v=2 --port 80 --name shop"
    found = yaml.safe_load(printed("istio", SHOP, *options.split())[0])
    cluster, *others = found["spec"]["configPatches"]

    assert found["metadata"] == {"name": "shop", "namespace": "123"}
    assert found["spec"]["workloadSelector"] == {"labels": {"app": "on", "v": "2"}}
    assert cluster["patch"]["value"]["name"] == "shop"
    assert {each["match"]["listener"]["portNumber"] for each in others} == {80}


def test_one_of_several_domains_must_be_chosen():
    both = SHOP, ROOT / "examples/rules/descriptors.yaml"

    assert "choose a --domain: the rules have `shop`, `edge`" in printed("envoy", *both, code=2)[1]
    assert "did you mean `shop`" in printed("envoy", *both, "--domain", "shp", code=1)[1]
    assert printed("envoy", *both, "--domain", "shop") == printed("envoy", SHOP)


def test_rules_that_would_refuse_every_request_as_too_large_are_an_error(write):
    many = [f"- {{name: n{each}, per: 'header:h{each}', rate: 1/s}}" for each in range(300)]
    rules = write("\n".join(["domain: shop", "limits:", *many]))

    assert "more than 256" in printed("envoy", rules, code=1)[1]


@pytest.mark.parametrize(
    ("words", "error"),
    [
        ("envoy --attribute user=jwt:sub", "is not NAME=SOURCE"),
        ("envoy --service ratekeeper", "is not HOST:PORT"),
        ("envoy --token a --token-variable B", "not both"),
        ("envoy --token-variable A)%", "takes a name"),
        ("envoy --tls-cert a", "needs both"),
        ("envoy --tls-name a", "needs --tls-ca"),
        ("istio --name Shop", "small letters"),
        ("istio --sidecar", "needs the --namespace"),
    ],
)
def test_bad_options_print_no_configuration(words, error):
    text, errors = printed(*words.split(), SHOP, code=2)

    assert error in errors
    assert not text
