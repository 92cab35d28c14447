# A fleet that already hashes on a session id.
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
                  prefix: /
                route:
                  cluster: vllm
                  hash_policy:
                  - header:
                      header_name: x-session-id
          http_filters:
          - name: envoy.filters.http.router
            typed_config:
              '@type': type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
  - name: vllm
    lb_policy: RING_HASH
    load_assignment:
      cluster_name: vllm
      endpoints:
      - lb_endpoints:
        - endpoint:
            address:
              socket_address:
                address: 127.0.0.1
                port_value: 24101
        - endpoint:
            address:
              socket_address:
                address: 127.0.0.1
                port_value: 24102
        - endpoint:
            address:
              socket_address:
                address: 127.0.0.1
                port_value: 24103
        - endpoint:
            address:
              socket_address:
                address: 127.0.0.1
                port_value: 24104
