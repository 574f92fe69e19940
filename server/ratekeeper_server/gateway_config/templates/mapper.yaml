status_code: $status
filter:
  metadata_filter:
    match_if_key_not_found: false
    matcher: {filter: envoy.filters.http.ratelimit, path: [{key: status}], value: {double_match: {exact: $status}}}
