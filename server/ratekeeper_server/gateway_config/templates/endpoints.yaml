$discovery
load_assignment:
  cluster_name: $name
  endpoints:
    - lb_endpoints:
        $endpoints
