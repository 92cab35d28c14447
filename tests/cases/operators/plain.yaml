# The company's edge proxy. Ask the platform team before you change it.
static_resources:
  listeners:
  - name: edge
    address:
      socket_address: { address: 127.0.0.1, port_value: 10000 }
    filter_chains:
    - filters:
      - name: envoy.filters.network.http_connection_manager
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: edge
          route_config:
            virtual_hosts:
            - name: all
              domains: [ "*" ]
              routes:
              # The model — “beta” for now.
              - match: { prefix: "/v1/" }
                route: { cluster: llm }   # no timeout yet

              # Everything else is the wiki, whose page names hold %2F.
              - match: { prefix: "/" }
                route: { cluster: wiki }
          http_filters:
          # Keep the router last.
          - name: envoy.filters.http.router
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

  clusters:
  - name: llm
    connect_timeout: 0.25s
    lb_policy: ROUND_ROBIN  # one replica so far
    load_assignment:
      cluster_name: llm
      endpoints:
      - lb_endpoints:
        - endpoint:
            address:
              socket_address: { address: 127.0.0.1, port_value: 8001 }

  - name: wiki
    connect_timeout: 0.25s
    load_assignment:
      cluster_name: wiki
      endpoints:
      - lb_endpoints:
        - endpoint:
            address:
              socket_address: { address: 127.0.0.1, port_value: 8080 }
# The end.
