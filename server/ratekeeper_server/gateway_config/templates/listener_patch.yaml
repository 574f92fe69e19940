applyTo: $target
match:
  context: $context
  listener:
    $port
    filterChain:
      filter:
        name: envoy.filters.network.http_connection_manager
        $sub_filter
patch:
  operation: $operation
  value:
    $value
