# Ratekeeper finds the client in X-Forwarded-For and the peer's address, by `trusted_proxies`.
# Envoy's own addition to that header will not do: a sidecar makes none, and 127.0.0.1 is replaced.
early_header_mutation_extensions:
  - name: envoy.http.early_header_mutation.header_mutation
    typed_config:
      "@type": type.googleapis.com/envoy.extensions.http.early_header_mutation.header_mutation.v3.HeaderMutation
      mutations:
        - remove: $header
        - append: {header: {key: $header, value: "%REQ(x-forwarded-for)%"}}
        - append: {header: {key: $header, value: "%DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT%"}}
