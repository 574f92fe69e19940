"""Runs `ratekeeper gateway` in this process, which is many times faster than starting it."""

from click.testing import CliRunner

from ratekeeper_server.cli import ratekeeper


def printed(*arguments, code=0):
    """Return the command's standard output and standard error."""
    done = CliRunner().invoke(ratekeeper, ["gateway", *map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == code, done.stderr
    return done.stdout, done.stderr


def manager_of(bootstrap):
    [listener] = bootstrap["static_resources"]["listeners"]
    return listener["filter_chains"][0]["filters"][0]["typed_config"]
