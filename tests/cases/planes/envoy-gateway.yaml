# Written by hand: the shape that Envoy Gateway 1.9 would emit for the chart and a second application.
# Routes and endpoints are static here, where it uses RDS and EDS. tests/chart/test_planes.py fills each $name from
# the shipped resources, and then applies their EnvoyPatchPolicy.
static_resources:
  listeners:
    - name: llm/gateway/https
      per_connection_buffer_limit_bytes: $buffer
      filter_chains:
        - transport_socket:
            name: envoy.transport_sockets.tls
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext
              common_tls_context: {alpn_protocols: [h2, http/1.1]}
          filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: https-10443
                use_remote_address: true
                normalize_path: true
                merge_slashes: true
                path_with_escaped_slashes_action: UNESCAPE_AND_REDIRECT
                server_header_transformation: PASS_THROUGH
                common_http_protocol_options: {headers_with_underscores_action: REJECT_REQUEST}
                http2_protocol_options:
                  {initial_stream_window_size: $stream_window, initial_connection_window_size: $connection_window, max_concurrent_streams: 100}
                http_filters:
                  - name: &saltgate envoy.filters.http.ext_proc/envoyextensionpolicy/llm/saltgate/extproc/0
                    disabled: true
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                      grpc_service:
                        envoy_grpc: {cluster_name: &sidecar envoyextensionpolicy/llm/saltgate/extproc/0, authority: saltgate.llm}
                        timeout: 10s
                        retry_policy:
                          {retry_on: $sidecar_retry_on, num_retries: 30, retry_back_off: {base_interval: 0.025s, max_interval: 0.5s}}
                      processing_mode: {request_header_mode: SEND, request_body_mode: $body_mode, response_header_mode: SKIP}
                      failure_mode_allow: $fail_open
                      status_on_error: {code: $status_on_error}
                      message_timeout: $message_timeout
                      metadata_options: {receiving_namespaces: {untyped: $namespaces}}
                  - name: envoy.filters.http.rbac
                    typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBAC}
                  - name: envoy.filters.http.router
                    typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router, suppress_envoy_headers: true}
                route_config:
                  ignore_port_in_host_matching: true
                  virtual_hosts:
                    - name: vllm
                      domains: [127.0.0.1]
                      routes:
                        - name: httproute/llm/saltgate/rule/0/match/0/llm_example_com
                          match: {prefix: /}
                          route:
                            cluster: &vllm httproute/llm/saltgate/rule/0
                            timeout: $timeout
                            idle_timeout: 3600s
                            hash_policy: [{header: {header_name: $affinity}}]
                            retry_policy: {retry_on: $retry_on, num_retries: 4}
                            upgrade_configs: [{upgrade_type: websocket}]
                          response_headers_to_add: $set_headers
                          response_headers_to_remove: $removed_headers
                          typed_per_filter_config:
                            *saltgate : {"@type": type.googleapis.com/envoy.config.route.v3.FilterConfig, config: {}}
                            envoy.filters.http.rbac:
                              "@type": type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBACPerRoute
                              rbac:
                                matcher:
                                  matcher_list:
                                    matchers:
                                      - predicate:
                                          and_matcher:
                                            predicate:
                                              - single_predicate:
                                                  input:
                                                    name: client_ip
                                                    typed_config: {"@type": type.googleapis.com/envoy.extensions.matching.common_inputs.network.v3.SourceIPInput}
                                                  custom_match:
                                                    name: ip_matcher
                                                    typed_config:
                                                      "@type": type.googleapis.com/envoy.extensions.matching.input_matchers.ip.v3.Ip
                                                      stat_prefix: client_ip
                                                      cidr_ranges: [{address_prefix: $allowed, prefix_len: 32}]
                                              - single_predicate:
                                                  input:
                                                    name: cel
                                                    typed_config: {"@type": type.googleapis.com/xds.type.matcher.v3.HttpAttributesCelMatchInput}
                                                  custom_match:
                                                    name: cel_matcher
                                                    typed_config:
                                                      "@type": type.googleapis.com/xds.type.matcher.v3.CelMatcher
                                                      expr_match: {cel_expr_parsed: {expr: $gate}}
                                        on_match:
                                          action:
                                            name: admitted
                                            typed_config: {"@type": type.googleapis.com/envoy.config.rbac.v3.Action, name: ALLOW}
                                  on_no_match:
                                    action:
                                      name: default
                                      typed_config: {"@type": type.googleapis.com/envoy.config.rbac.v3.Action, name: $otherwise, action: $otherwise}
                    - name: shop
                      domains: [shop.example.com]
                      routes:
                        - match: {prefix: /}
                          route: {cluster: shop, upgrade_configs: [{upgrade_type: websocket}]}
  clusters:
    - name: *vllm
      load_assignment: {cluster_name: *vllm}
      per_connection_buffer_limit_bytes: 32768
      ignore_health_on_host_removal: true
      circuit_breakers: &breakers
        thresholds: [{max_connections: 100000, max_pending_requests: 100000, max_requests: 100000, max_retries: 100000}]
      load_balancing_policy:
        policies:
          - typed_extension_config:
              name: envoy.load_balancing_policies.maglev
              typed_config: {"@type": type.googleapis.com/envoy.extensions.load_balancing_policies.maglev.v3.Maglev}
    - name: *sidecar
      load_assignment: {cluster_name: *sidecar}
      per_connection_buffer_limit_bytes: 32768
      circuit_breakers: *breakers
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config:
            http2_protocol_options: {initial_stream_window_size: 65536, initial_connection_window_size: 1048576}
    - name: shop
      load_assignment: {cluster_name: shop}
