"""Each module turns one protocol into charges, and their outcomes into its reply."""
