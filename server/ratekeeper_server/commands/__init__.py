"""The subcommands of `ratekeeper`. Each imports what it needs only when it runs."""
