# Envoy in front of vLLM, with the saltgate sidecar.
#
#   client --TLS--> ext_proc (saltgate) --> gate --> router --> second gate --> vLLM
#
# To use it, change the four places marked EDIT, and run `saltgate check` on the result.
# `saltgate up`, docker-compose.yml and the tests all run this file.

admin:  # loopback only: whoever reaches it can stop Envoy and read its config
  address:
    socket_address: {address: 127.0.0.1, port_value: 9901}

static_resources:
  listeners:
    - name: https
      address:
        socket_address: {address: 0.0.0.0, port_value: 8443}
      # The largest body on HTTP/1.1, 32 MiB. The default of 1 MiB refuses long prompts.
      per_connection_buffer_limit_bytes: 33554432
      filter_chains:
        - transport_socket:
            name: envoy.transport_sockets.tls
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext
              common_tls_context:
                alpn_protocols: [h2, http/1.1]
                tls_certificates:  # EDIT: your certificate and its key
                  - certificate_chain: {filename: /etc/saltgate/tls/tls.crt}
                    private_key: {filename: /etc/saltgate/tls/tls.key}
          filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: https
                use_remote_address: true  # at the edge: clients can't set x-envoy-* headers or the request id
                http2_protocol_options:
                  # The largest body that Envoy takes on HTTP/2, 40 MiB; saltgate refuses from 32 MiB. The margin is for
                  # clients such as httpx, which read that 413 only after they have sent everything.
                  initial_stream_window_size: 41943040
                  initial_connection_window_size: 41943040
                  max_concurrent_streams: 1024

                # vLLM must see the very path that saltgate judged.
                normalize_path: true
                merge_slashes: true
                path_with_escaped_slashes_action: REJECT_REQUEST

                request_headers_timeout: 30s
                request_timeout: 300s  # for the upload alone
                stream_idle_timeout: 3600s  # a reply that isn't streamed is silent until it is complete

                route_config:
                  virtual_hosts:
                    - name: vllm
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}  # saltgate decides which endpoints are open
                          route:
                            cluster: vllm
                            timeout: 0s  # the default of 15 s cuts generations
                      response_headers_to_add:
                        - header: {key: x-cache-scope, value: "%DYNAMIC_METADATA(saltgate:scope)%"}
                          append_action: OVERWRITE_IF_EXISTS_OR_ADD

                http_filters:
                  # GET /healthz needs no key. It is 200 while a sidecar and a vLLM pass their active checks.
                  - name: envoy.filters.http.health_check
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.health_check.v3.HealthCheck
                      pass_through_mode: false
                      headers:
                        - {name: ":method", string_match: {exact: GET}}
                        - {name: ":path", string_match: {exact: /healthz}}
                      cluster_min_healthy_percentages:
                        saltgate: {value: 1}
                        vllm: {value: 1}

                  # Filters that authenticate, answer CORS preflights or choose the route go here: see examples/.

                  - name: envoy.filters.http.ext_proc
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                      grpc_service:
                        envoy_grpc: {cluster_name: saltgate}
                        initial_metadata:  # EDIT: saltgate's settings. A value may not be empty or hold a percent sign.
                          - {key: saltgate-deployment, value: prod}
                          - {key: saltgate-tenant, value: api-key}
                          - {key: saltgate-scope, value: tenant}
                          - {key: saltgate-open, value: models}
                        retry_policy:  # bridges a restart of the sidecar; under envoy_grpc it would do nothing
                          retry_on: connect-failure,refused-stream,reset,unavailable,cancelled,internal
                          num_retries: 30
                          retry_back_off: {base_interval: 0.025s, max_interval: 0.5s}
                      processing_mode:
                        request_header_mode: SEND
                        request_body_mode: BUFFERED  # saltgate refuses in any other mode
                        response_header_mode: SKIP
                      failure_mode_allow: false
                      status_on_error: {code: ServiceUnavailable}
                      message_timeout: 10s  # the default of 200 ms is too short for large bodies
                      metadata_options:
                        receiving_namespaces:
                          untyped: [saltgate]  # lets the sidecar set the marker that the gates look for

                  # The gate. In several failure modes ext_proc passes the original body on, and then no marker is set.
                  # Put no filter after it that changes the body or the route.
                  - name: saltgate.gate
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBAC
                      rules:
                        action: ALLOW
                        policies:
                          admitted:
                            permissions: [{any: true}]
                            principals:
                              - sourced_metadata:
                                  metadata_matcher: {filter: saltgate, path: [{key: admitted}], value: {bool_match: true}}

                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

                # The path is logged without its query string, where a client might put a key.
                access_log:
                  - name: envoy.access_loggers.stdout
                    filter:
                      not_health_check_filter: {}
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.access_loggers.stream.v3.StdoutAccessLog
                      log_format:
                        json_format:
                          time: "%START_TIME%"
                          request_id: "%REQ(X-REQUEST-ID)%"
                          method: "%REQ(:METHOD)%"
                          path: "%PATH(NQ:ORIG_OR_PATH)%"
                          status: "%RESPONSE_CODE%"
                          details: "%RESPONSE_CODE_DETAILS%"
                          duration_ms: "%DURATION%"
                          tenant: "%DYNAMIC_METADATA(saltgate:tenant)%"
                          scope: "%DYNAMIC_METADATA(saltgate:scope)%"
                          key: "%DYNAMIC_METADATA(saltgate:key)%"

                # Envoy's own refusals, as JSON that the SDKs understand. The first mapper that matches applies.
                # Each status has two: Anthropic's shape under /v1/messages, then OpenAI's.
                local_reply_config:
                  body_format:
                    content_type: application/json
                    text_format_source: {inline_string: "%LOCAL_REPLY_BODY%"}
                  mappers:
                    - filter:  # saltgate's refusals are JSON already
                        metadata_filter:
                          matcher: {filter: saltgate, path: [{key: refused}], value: {bool_match: true}}
                          match_if_key_not_found: false

                    - filter:
                        and_filter:
                          filters:
                            - &anthropic
                              header_filter:
                                header: {name: ":path", string_match: {contains: /v1/messages}}
                            - &is403 {status_code_filter: {comparison: {op: EQ, value: {default_value: 403, runtime_key: saltgate.403}}}}
                      body:
                        inline_string: '{"type":"error","error":{"type":"permission_error","message":"Envoy did not admit this request. Send a plain request with a JSON body; if you did, ask the operator."}}'
                    - filter: *is403
                      body:
                        inline_string: '{"error":{"message":"Envoy did not admit this request. Send a plain request with a JSON body; if you did, ask the operator.","type":"permission_error","param":null,"code":"not_admitted"}}'

                    - filter:
                        and_filter:
                          filters:
                            - *anthropic
                            - &is413 {status_code_filter: {comparison: {op: EQ, value: {default_value: 413, runtime_key: saltgate.413}}}}
                      body:
                        inline_string: '{"type":"error","error":{"type":"request_too_large","message":"The body is over 32 MiB. Send less."}}'
                    - filter: *is413
                      body:
                        inline_string: '{"error":{"message":"The body is over 32 MiB. Send less.","type":"invalid_request_error","param":null,"code":"too_large"}}'

                    - filter:
                        and_filter:
                          filters:
                            - *anthropic
                            - &is5xx {status_code_filter: {comparison: {op: GE, value: {default_value: 500, runtime_key: saltgate.500}}}}
                      body:
                        inline_string: '{"type":"error","error":{"type":"api_error","message":"The saltgate sidecar or the model server is down or slow. Try again."}}'
                    - filter: *is5xx
                      body:
                        inline_string: '{"error":{"message":"The saltgate sidecar or the model server is down or slow. Try again.","type":"server_error","param":null,"code":"unavailable"}}'

                    # All others, such as a 400 for an escaped slash or an authentication filter's 401.
                    - filter:
                        and_filter:
                          filters:
                            - *anthropic
                            - &is4xx {status_code_filter: {comparison: {op: GE, value: {default_value: 400, runtime_key: saltgate.400}}}}
                      body_format_override:
                        json_format:
                          type: error
                          error: {type: invalid_request_error, message: &cause "Envoy refused this request: %RESPONSE_CODE_DETAILS%"}
                    - filter: *is4xx
                      body_format_override:
                        json_format:
                          error: {message: *cause, type: invalid_request_error, param: null, code: refused_by_envoy}

  clusters:
    - name: saltgate
      type: STATIC
      load_assignment:
        cluster_name: saltgate
        endpoints:
          - lb_endpoints:  # EDIT: the sidecar's --listen; one entry for each of its --workers
              - endpoint: {address: {pipe: {path: /run/saltgate/sidecar.sock}}}
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http2_protocol_options: {}}
      circuit_breakers: &breakers  # the defaults (1,024, and 3 retries) refuse requests under load
        thresholds:
          - {max_connections: 100000, max_pending_requests: 100000, max_requests: 100000, max_retries: 100000}
      health_checks:
        - grpc_health_check: {}
          interval: 0.5s  # a draining sidecar waits for two of these
          no_traffic_interval: 0.5s
          timeout: 2s
          healthy_threshold: 1
          unhealthy_threshold: 1

    - name: vllm
      type: STRICT_DNS
      dns_lookup_family: V4_PREFERRED
      load_assignment:
        cluster_name: vllm
        endpoints:
          - lb_endpoints:  # EDIT: vLLM, which nothing but Envoy may reach
              - endpoint: {address: {socket_address: {address: vllm, port_value: 8000}}}
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http_protocol_options: {}}
          common_http_protocol_options: {idle_timeout: 4s}  # vLLM closes an idle connection after 5 s
          http_filters:
            # The second gate. It also stops what comes by another listener, or by an upgrade with filters of its own.
            - name: saltgate.cluster_gate
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua
                default_source_code:
                  inline_string: |
                    function envoy_on_request(handle)
                      local marker = handle:streamInfo():dynamicMetadata():get("saltgate")
                      if marker == nil or marker.admitted ~= true then
                        handle:respond({[":status"] = "403"}, "")
                      end
                    end
            - name: envoy.filters.http.upstream_codec
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.http.upstream_codec.v3.UpstreamCodec
      circuit_breakers: *breakers
      health_checks:
        - http_health_check: {path: /health}
          interval: 1s
          no_traffic_interval: 1s
          timeout: 5s
          healthy_threshold: 1
          unhealthy_threshold: 2
