# Keep this next to the router, where it sees the response before other filters change it.
name: envoy.filters.http.header_to_metadata
typed_config:
  "@type": type.googleapis.com/envoy.extensions.filters.http.header_to_metadata.v3.Config
  $request_rules
  response_rules:
    $status
    - {header: ratekeeper-cost, on_header_present: {metadata_namespace: ratekeeper, key: cost}, remove: true}
