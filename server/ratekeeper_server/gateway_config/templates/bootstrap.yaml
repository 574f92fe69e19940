static_resources:
  listeners:
    - address: $listen
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: $domain
                use_remote_address: true
                access_log: # `ratekeeper replay` reads this format
                  - name: stdout
                    typed_config: {"@type": type.googleapis.com/envoy.extensions.access_loggers.stream.v3.StdoutAccessLog}
                route_config:
                  virtual_hosts:
                    - name: $domain
                      domains: ["*"]
                      routes: [{match: {prefix: /}, route: {cluster: app}}]
                http_filters:
                  $filters
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
                $manager
  clusters:
    - name: app
      $app
    $cluster
