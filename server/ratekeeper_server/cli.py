"""The `ratekeeper` command. The subcommands import lazily, so that each starts fast."""

import click

from ratekeeper_server.commands.account import account
from ratekeeper_server.commands.callers import check, inspect, reset
from ratekeeper_server.commands.doctor import doctor
from ratekeeper_server.commands.explain import explain
from ratekeeper_server.commands.gateway import gateway
from ratekeeper_server.commands.limits import limits
from ratekeeper_server.commands.override import override
from ratekeeper_server.commands.replay import replay
from ratekeeper_server.commands.rule_files import schema, validate
from ratekeeper_server.commands.serve import serve
from ratekeeper_server.commands.usage import usage


@click.group(
    commands=[
        serve,
        validate,
        schema,
        gateway,
        explain,
        replay,
        limits,
        check,
        inspect,
        reset,
        override,
        account,
        usage,
        doctor,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="ratekeeper")
def ratekeeper() -> None:
    """One exact rate limit across all your gateways and application servers."""
