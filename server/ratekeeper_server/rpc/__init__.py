"""Small servers for gRPC, HTTP and SPOP that know nothing of rate limits."""
