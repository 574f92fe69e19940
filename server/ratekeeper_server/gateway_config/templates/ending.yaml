apply_on_stream_done: true # This ends the request, by the lease that Ratekeeper gave it.
actions:
  - metadata:
      descriptor_key: ratekeeper.lease
      metadata_key: {key: envoy.filters.http.ratelimit, path: [{key: lease}]}
  $report
