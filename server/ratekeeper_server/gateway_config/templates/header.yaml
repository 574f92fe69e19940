extension: # `request_headers` would send only the first value of a repeated header.
  name: $key
  typed_config:
    "@type": type.googleapis.com/envoy.type.matcher.v3.HttpRequestHeaderMatchInput
    header_name: $header
