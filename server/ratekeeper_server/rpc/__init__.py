"""A small gRPC server that knows nothing of rate limits."""
