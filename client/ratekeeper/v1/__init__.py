"""Generated from proto/ratekeeper/v1 by `make generated`."""
