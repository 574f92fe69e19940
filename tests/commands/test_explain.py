from tests.command_line import run, run_json

LIMITS = """
    domain: shop
    access:
      - deny: 203.0.113.7
      - exempt: 192.168.1.0/24
    limits:
      - {name: login, when: {method: POST, path: /login}, per: client_ip, rate: 5/m, block_for: 15m}
      - {name: api, when: {path: /api/*}, per: "header:X-Api-Key", rate: 100/m, burst: 20}
      - {name: office, when: {client_ip: 10.0.0.0/8}, concurrency: 2}
      - {name: free, unless: {plan: paid}, per: user, rate: 20/10s, algorithm: sliding_log}
"""
TREE = """
    domain: edge
    descriptors:
      - key: plan
        value: free
        descriptors:
          - {key: user, rate_limit: {name: usual, unit: minute, requests_per_unit: 5}}
          - {key: user, value: bot*, rate_limit: {unit: minute, requests_per_unit: 1}}
      - key: vip
        rate_limit: {unlimited: true, replaces: [{name: usual}]}
"""


def reasons(found):
    return {missed["limit"]: missed["reasons"] for missed in found["not_matched"]}


def test_names_each_bucket_and_each_unmet_condition(write):
    request = "method=get", "path=//api/../api/x?y=1", "client_ip=192.0.2.1:80", "plan=paid"
    keys = "header:x-api-key=a", "header:X-API-KEY=b"
    found = run_json("explain", write(LIMITS), "shop", *request, *keys, "usr=1")
    settings = {"rate": "100/m", "algorithm": "token_bucket", "burst": 20}
    assert found["matched"] == [
        {"limit": "api", "settings": settings, "bucket": f"header:x-api-key={key}"} for key in "ab"
    ]
    assert reasons(found)["login"][0] == "when: needs method POST, but it is `GET`"
    assert reasons(found)["login"][1].startswith("when: needs path /login, but it is `/api/x`")
    assert reasons(found)["office"] == ["when: needs client_ip 10.0.0.0/8, but it is `192.0.2.1`"]
    assert reasons(found)["free"] == ["unless: plan is paid"]
    assert found["notes"] == ["no rule reads `usr`"]


def test_gives_the_access_lists_verdict(write):
    denied = run_json("explain", write(LIMITS), "shop", "client_ip=203.0.113.7")
    assert (denied["verdict"], denied["access"]) == ("denied", ["item 1 says deny"])
    exempt = run_json(
        "explain", write(LIMITS), "shop", "remote_address=192.168.1.9", "--require-match", code=3
    )
    assert (exempt["verdict"], exempt["matched"]) == ("exempt", [])
    assert reasons(exempt)["free"] == ["the access list exempts the client"]


def test_follows_descriptors_down_the_tree(write):
    found = run_json(
        "explain", write(TREE), "edge", "plan=free", "user=bot7", "+", "plan=free", "id=1"
    )
    assert [met["bucket"] for met in found["matched"]] == ["plan=free user=bot7"]
    assert found["walks"][1] == {
        "descriptor": "plan=free id=1",
        "reached": "plan=free",
        "result": "nothing there takes `id=1`",
        "offered": ["user", "user=bot*"],
    }
    assert reasons(found) == {
        "usual (plan=free user)": ["entry 2, `user=bot7`, goes to `user=bot*`, not `user`"]
    }


def test_says_when_a_limit_is_replaced(write):
    found = run_json("explain", write(TREE), "edge", "plan=free", "user=ann", "+", "vip=1")
    assert found["verdict"] == "no_limit"
    assert reasons(found)["usual (plan=free user)"] == ["another limit of the request replaces it"]


def test_shows_only_the_nearest_of_many_misses(write):
    limits = "".join(f"- {{name: l{n}, when: {{path: /v/{n}/x}}, rate: 1/s}}\n" for n in range(300))
    rules = write(f"domain: big\nlimits:\n{limits}")
    lines = run("explain", rules, "big", "path=/v/123/y")[0].splitlines()
    assert len(lines) < 25
    assert next(line for line in lines if "needs" in line).startswith("l123 ")
    assert lines[-1].startswith("and 285 more")


def test_values_cannot_act_on_the_terminal(write):
    output, _ = run("explain", write(LIMITS), "shop", b"user=\x1b[2J\xff", "path=/\x07\n")
    assert r"user=\x1b[2J\xff" in output
    assert output.replace("\n", "").isprintable()


def test_mistakes(write):
    assert "did you mean `shop`?" in run("explain", write(LIMITS), "shpo", "a=b", code=1)[1]
    assert "is not key=value" in run("explain", write(LIMITS), "shop", "a=b", "c", code=2)[1]
    assert "then the DOMAIN" in run("explain", write(LIMITS), "a=b", code=2)[1]
