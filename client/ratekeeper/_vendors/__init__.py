"""All that the httpx transports and the requests adapter share. It imports neither library."""
