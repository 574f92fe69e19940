"""What the tests of traces share."""

RULES = """
domain: shop
limits:
  - {name: user, when: {user: kim-secret}, per: user, rate: 1/h}
  - {name: login, when: {path: /login}, per: client_ip, rate: 1/h}
"""


def parent(number, flags=1):
    """A traceparent whose trace and span both have this number."""
    return f"00-{number:032x}-{number:016x}-{flags:02x}"


def sending_to(receiver, **more):
    return {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url, **more}


def after_stop(service, receiver):
    """Stop the service, which must flush, and return all its spans."""
    service.process.terminate()
    assert service.process.wait(10) == 0
    assert "Traceback" not in service.log
    return receiver.spans


def by_parent(spans):
    """The spans by the number that `parent` was given."""
    assert all(int(each.trace, 16) == int(each.parent, 16) for each in spans)
    found = {int(each.parent, 16): each for each in spans}
    assert len(found) == len(spans)
    return found
