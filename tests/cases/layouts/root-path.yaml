# vLLM serves under /llm, with --root-path.
static_resources:
  listeners:
  - name: main
    address:
      socket_address:
        address: 127.0.0.1
        port_value: 24100
    filter_chains:
    - filters:
      - name: envoy.filters.network.http_connection_manager
        typed_config:
          '@type': type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: main
          route_config:
            virtual_hosts:
            - name: all
              domains:
              - '*'
              routes:
              - match:
                  prefix: /llm/
                route:
                  cluster: vllm
              - match:
                  prefix: /
                route:
                  cluster: other
          http_filters:
          - name: envoy.filters.http.router
            typed_config:
              '@type': type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
  - name: vllm
    load_assignment:
      cluster_name: vllm
      endpoints:
      - lb_endpoints:
        - endpoint:
            address:
              socket_address:
                address: 127.0.0.1
                port_value: 24101
  - name: other
    load_assignment:
      cluster_name: other
      endpoints:
      - lb_endpoints:
        - endpoint:
            address:
              socket_address:
                address: 127.0.0.1
                port_value: 24110
