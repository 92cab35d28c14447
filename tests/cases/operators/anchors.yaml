---
# Two listeners. The model and the shop share their settings through anchors, in both directions.
static_resources:
    listeners:
        - name: public
          address: {socket_address: {address: 127.0.0.1, port_value: 10000}}
          per_connection_buffer_limit_bytes: 32768  # from Envoy's advice for an edge proxy
          filter_chains:
              - filters:
                    - name: envoy.filters.network.http_connection_manager
                      typed_config:
                          '@type': &manager type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                          stat_prefix: public
                          http_filters: &filters
                              - name: envoy.filters.http.router
                                typed_config:
                                    '@type': type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
                          route_config:
                              virtual_hosts:
                                  - name: public
                                    domains: ['*']
                                    routes:
                                        - match: {prefix: /llm/}
                                          route:
                                              cluster: llm
                                              prefix_rewrite: /
                                              retry_policy: &retries {retry_on: connect-failure, num_retries: 2}
                                          response_headers_to_add: &branding
                                              - header: {key: x-served-by, value: edge}
                                        - &shop
                                          match: {prefix: /}
                                          route:
                                              cluster: shop
                                              retry_policy: *retries
                                          response_headers_to_add: *branding  # marketing wants it
        - name: office
          address: {socket_address: {address: 127.0.0.1, port_value: 10001}}
          filter_chains:
              - filters:
                    - name: envoy.filters.network.http_connection_manager
                      typed_config:
                          '@type': *manager
                          stat_prefix: office
                          http_filters: *filters
                          route_config:
                              virtual_hosts:
                                  - {name: office, domains: ['*'], routes: [*shop]}
    clusters:
        - name: shop
          typed_extension_protocol_options: &http1
              envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
                  '@type': type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
                  explicit_http_config:
                      http_protocol_options: {}
          load_assignment:
              cluster_name: shop
              endpoints: [{lb_endpoints: [{endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 8080}}}}]}]
        - name: llm
          typed_extension_protocol_options: *http1
          load_assignment:
              cluster_name: llm
              endpoints: [{lb_endpoints: [{endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 8001}}}}]}]
