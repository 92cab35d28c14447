# A listener that also serves other applications, with vLLM under /llm. saltgate and its gate are off, and only the
# route to vLLM turns them on. The gate on vLLM's cluster refuses any route that forgets to.
# TLS, the HTTP versions, the buffer limits and the idle timeout hold for the whole listener.
#
# Change the places marked EDIT here and in ../certificate.yaml, and run `saltgate check` on the result. This file has only
# its subject and what saltgate requires. ../envoy.yaml explains those parts, and adds health checks, a log and JSON errors.

node: {id: saltgate, cluster: saltgate}
static_resources:
  listeners:
    - name: https
      address: {socket_address: {address: 0.0.0.0, port_value: 8443}}
      per_connection_buffer_limit_bytes: 33554432
      filter_chains:
        - transport_socket:
            name: tls
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext
              common_tls_context:
                alpn_protocols: [h2, http/1.1]
                tls_certificate_sds_secret_configs: [{name: certificate, sds_config: {path_config_source: {path: /etc/envoy/certificate.yaml}}}]
          filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: https
                use_remote_address: true
                stream_idle_timeout: 3600s
                http2_protocol_options: {initial_stream_window_size: 41943040, initial_connection_window_size: 41943040}
                route_config:
                  virtual_hosts:
                    - name: all
                      domains: ["*"]
                      routes:
                        - match: {prefix: /llm/}
                          route:
                            cluster: vllm
                            prefix_rewrite: /
                            timeout: 0s
                            hash_policy: [{header: {header_name: x-saltgate-affinity}}]
                            retry_policy:
                              retry_on: connect-failure
                              num_retries: 4
                              host_selection_retry_max_attempts: 200
                              retry_host_predicate:
                                - name: previous_hosts
                                  typed_config: {"@type": type.googleapis.com/envoy.extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate}
                              retriable_request_headers:
                                - {name: content-length, range_match: {start: 0, end: 1048576}}
                                - {name: content-length, present_match: false}
                          typed_per_filter_config:
                            envoy.filters.http.ext_proc:
                              "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExtProcPerRoute
                              overrides: {grpc_initial_metadata: [{key: saltgate-path-prefix, value: /llm}]}
                            saltgate.gate:
                              "@type": type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBACPerRoute
                              rbac:
                                rules:
                                  policies:
                                    admitted:
                                      permissions: [{any: true}]
                                      principals: [{sourced_metadata: {metadata_matcher: {filter: saltgate, path: [{key: admitted}], value: {bool_match: true}}}}]
                            saltgate.rate_limit:
                              "@type": type.googleapis.com/envoy.config.route.v3.FilterConfig
                              config: {}
                          response_headers_to_remove: [x-envoy-upstream-service-time, x-cache-replica, location]
                          response_headers_to_add:
                            - {header: {key: x-cache-scope, value: "%DYNAMIC_METADATA(saltgate:scope)%"}, append_action: OVERWRITE_IF_EXISTS_OR_ADD}
                            - header:
                                key: x-cache-replica
                                value: "%CEL(has(metadata.filter_metadata.saltgate) && has(metadata.filter_metadata.saltgate.audit) && response.code_details == 'via_upstream' ? upstream.address : '')%"
                        - match: {prefix: /}  # the other applications' routes stay as they are
                          route: {cluster: website}
                http_filters:
                  - name: saltgate.rate_limit
                    disabled: true  # until a route turns it on
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.local_ratelimit.v3.LocalRateLimit
                      stat_prefix: credential
                      descriptors:
                        - entries: [{key: credential}]
                          token_bucket: {max_tokens: 6000, tokens_per_fill: 200, fill_interval: 1s}
                      max_dynamic_descriptors: 1000
                      rate_limits:
                        - actions:
                            - extension:
                                name: authorization
                                typed_config:
                                  "@type": type.googleapis.com/envoy.extensions.rate_limit_descriptors.expr.v3.Descriptor
                                  descriptor_key: credential
                                  text: "re.extract(request.headers['authorization'], r'^(?i:bearer) \\s*([!-~]{16,})\\s*$', r'\\1')"
                        - actions:
                            - extension:
                                name: x-api-key
                                typed_config:
                                  "@type": type.googleapis.com/envoy.extensions.rate_limit_descriptors.expr.v3.Descriptor
                                  descriptor_key: credential
                                  text: "re.extract(request.headers['x-api-key'], '^[!-~]{16,}$', r'\\0')"
                        - actions:
                            - extension:
                                name: api-key
                                typed_config:
                                  "@type": type.googleapis.com/envoy.extensions.rate_limit_descriptors.expr.v3.Descriptor
                                  descriptor_key: credential
                                  text: "re.extract(request.headers['api-key'], '^[!-~]{16,}$', r'\\0')"
                        - actions:
                            - extension:
                                name: keyless
                                typed_config:
                                  "@type": type.googleapis.com/envoy.extensions.rate_limit_descriptors.expr.v3.Descriptor
                                  descriptor_key: credential
                                  text: "'authorization' in request.headers && request.headers['authorization'].matches(r'^(?i:bearer) \\s*[!-~]{16,}\\s*$') || 'x-api-key' in request.headers && request.headers['x-api-key'].matches('^[!-~]{16,}$') || 'api-key' in request.headers && request.headers['api-key'].matches('^[!-~]{16,}$') ? request.headers['no such header'] : connection.mtls ? connection.sha256_peer_certificate_digest : source.address"
                      token_bucket: {max_tokens: 6000, tokens_per_fill: 200, fill_interval: 1s}
                      always_consume_default_token_bucket: false
                      filter_enabled: {default_value: {numerator: 100}}
                      filter_enforced: {default_value: {numerator: 100}}
                      response_headers_to_add: [{header: {key: retry-after, value: "1"}}]
                  - name: envoy.filters.http.ext_proc
                    disabled: true  # until a route configures it
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                      grpc_service:
                        envoy_grpc: {cluster_name: saltgate}
                        initial_metadata:
                          - {key: saltgate-tenant, value: api-key}
                          - {key: saltgate-open, value: models}
                        retry_policy: {retry_on: "connect-failure,refused-stream,reset,unavailable,cancelled,internal", num_retries: 30, retry_back_off: {base_interval: 0.025s, max_interval: 0.5s}}
                      processing_mode: {request_header_mode: SEND, request_body_mode: BUFFERED, response_header_mode: SKIP}
                      status_on_error: {code: ServiceUnavailable}
                      message_timeout: 60s
                      metadata_options:
                        receiving_namespaces: {untyped: [saltgate]}
                      max_message_timeout: 120s
                  - name: saltgate.gate  # without rules it lets all pass; the route to vLLM supplies them
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBAC
                  - name: envoy.filters.http.router
                    typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router}

  clusters:
    - name: saltgate
      load_assignment:
        cluster_name: saltgate
        endpoints: [{lb_endpoints: [{endpoint: {address: {pipe: {path: /run/saltgate/sidecar.sock}}}}]}]  # EDIT
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http2_protocol_options: {}}
      circuit_breakers: &breakers {thresholds: [{max_connections: 100000, max_pending_requests: 100000, max_requests: 100000, max_retries: 100000}]}
      common_lb_config: {healthy_panic_threshold: {value: 1}}
      health_checks: [{grpc_health_check: {}, interval: 0.5s, no_traffic_interval: 0.5s, timeout: 10s, healthy_threshold: 1, unhealthy_threshold: 1}]
    - name: vllm
      type: STRICT_DNS
      load_assignment:
        cluster_name: vllm
        endpoints: [{lb_endpoints: [{endpoint: {address: {socket_address: {address: vllm, port_value: 8000}}}}]}]  # EDIT
      lb_policy: MAGLEV
      common_lb_config: {consistent_hashing_lb_config: {hash_balance_factor: 300}, healthy_panic_threshold: {value: 1}}
      circuit_breakers: *breakers
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http_protocol_options: {}}
          common_http_protocol_options: {idle_timeout: 4s}
          http_filters:
            - name: saltgate.cluster_gate
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua
                default_source_code:
                  inline_string: |
                    function envoy_on_request(handle)
                      local marker = handle:streamInfo():dynamicMetadata():get("saltgate")
                      if marker == nil or marker.admitted ~= true then handle:respond({[":status"] = "403"}, "") end
                    end
            - name: envoy.filters.http.upstream_codec
              typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.upstream_codec.v3.UpstreamCodec}
      health_checks:
        - http_health_check:
            path: /health
            request_headers_to_add:
              - {header: {key: authorization, value: "Bearer %ENVIRONMENT(VLLM_API_KEY)%"}}
          interval: 2s
          no_traffic_interval: 2s
          timeout: 4s
          healthy_threshold: 1
          unhealthy_threshold: 8
          unhealthy_edge_interval: 0.1s
    - name: website
      type: STRICT_DNS
      load_assignment:
        cluster_name: website
        endpoints: [{lb_endpoints: [{endpoint: {address: {socket_address: {address: website, port_value: 8080}}}}]}]  # EDIT
