type: STRICT_DNS
dns_lookup_family: V4_PREFERRED
dns_refresh_rate: 1s # Envoy must find a new instance before the old one stops.
