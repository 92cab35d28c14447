# Envoy in front of vLLM, with the saltgate sidecar.
#
#   client --TLS--> ext_proc (saltgate) --> gate --> router --> second gate --> vLLM
#
# To use it, change the places marked EDIT here and in certificate.yaml, and run `saltgate check` on the result.
# `saltgate up`, docker-compose.yml and the tests all run this file.

admin:  # loopback only: whoever reaches it can stop Envoy and read its config
  address:
    socket_address: {address: 127.0.0.1, port_value: 9901}
  ignore_global_conn_limit: true

node: {id: saltgate, cluster: saltgate}  # Envoy reads certificate.yaml only if it has a name

layered_runtime:
  layers:  # connections take turns, so that one with a thousand new requests doesn't hold up the others
    - {name: saltgate, static_layer: {http.max_requests_per_io_cycle: 4}}
    - {name: admin, admin_layer: {}}

overload_manager:
  refresh_interval: 0.1s
  resource_monitors:
    - name: envoy.resource_monitors.global_downstream_max_connections
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.resource_monitors.downstream_connections.v3.DownstreamConnectionsConfig
        max_active_downstream_connections: 10000
    - name: envoy.resource_monitors.fixed_heap
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.resource_monitors.fixed_heap.v3.FixedHeapConfig
        max_heap_size_bytes: 1073741824  # about two thirds of the memory that Envoy may use
  # Replies that clients don't read fill the heap. These actions drop them, and refuse no new request.
  buffer_factory_config: {minimum_account_to_track_power_of_two: 20}  # streams that hold under 1 MiB are never reset
  actions:
    - name: envoy.overload_actions.reset_high_memory_stream  # HTTP/2
      triggers: [{name: envoy.resource_monitors.fixed_heap, threshold: {value: 0.85}}]
    - name: envoy.overload_actions.reduce_timeouts  # HTTP/1.1, where a connection is idle once its reply is buffered
      triggers: &short_of_memory [{name: envoy.resource_monitors.fixed_heap, threshold: {value: 0.6}}]
      typed_config:
        "@type": type.googleapis.com/envoy.config.overload.v3.ScaleTimersOverloadActionConfig
        timer_scale_factors: [{timer: HTTP_DOWNSTREAM_CONNECTION_IDLE, min_timeout: 0.2s}]
    - name: envoy.overload_actions.shrink_heap
      triggers: *short_of_memory

static_resources:
  listeners:
    - name: https
      address:
        socket_address: {address: 0.0.0.0, port_value: 8443}
      # The largest body on HTTP/1.1, 32 MiB. The default of 1 MiB refuses long prompts.
      # It is also how much of an unread reply Envoy holds. On Envoy 1.40, docs/limits.md shows how to hold less.
      per_connection_buffer_limit_bytes: 33554432
      filter_chains:
        - transport_socket_connect_timeout: 60s  # for the TLS handshake, of which a client may have thousands under way
          transport_socket:
            name: envoy.transport_sockets.tls
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext
              common_tls_context:
                alpn_protocols: [h2, http/1.1]
                tls_certificate_sds_secret_configs:  # a certificate that is named here directly is never read again
                  - name: certificate
                    sds_config: {path_config_source: {path: /etc/envoy/certificate.yaml}}
          filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: https
                use_remote_address: true  # at the edge: clients can't set x-envoy-* headers or the request id
                always_set_request_id_in_response: true
                http_protocol_options:
                  accept_http_10: true  # nginx's default towards an upstream
                  default_host_for_http_10: localhost
                  # Every offer of an upgrade is ignored, except a WebSocket's, which gets a 426 below.
                  ignore_http_11_upgrade: [{safe_regex: {regex: "(?i)([^w]|w[^e]|we[^b]|web[^s]).*|w|we|web"}}]
                http2_protocol_options:
                  # The largest body that Envoy takes on HTTP/2, 40 MiB; saltgate refuses from 32 MiB. The margin is for
                  # clients such as httpx, which read that 413 only after they have sent everything.
                  initial_stream_window_size: 41943040
                  initial_connection_window_size: 41943040
                  max_concurrent_streams: 1024

                # vLLM must see the very path that saltgate judged.
                normalize_path: true
                merge_slashes: true
                # SDKs escape the slash in a model's name under /v1/models. saltgate refuses an escaped one elsewhere.
                path_with_escaped_slashes_action: KEEP_UNCHANGED

                common_http_protocol_options: {idle_timeout: 120s}  # for a connection with no request
                drain_timeout: 0.5s  # from then until it is closed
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
                            hash_policy:  # saltgate names the conversation, and all its turns go to one replica
                              - header: {header_name: x-saltgate-affinity}
                            retry_policy:  # only where no replica can have seen the request
                              retry_on: connect-failure
                              num_retries: 4
                              host_selection_retry_max_attempts: 200  # with few draws, some conversations find only dead replicas
                              retriable_request_headers:  # Envoy keeps a body that it may retry until the reply begins
                                - {name: content-length, range_match: {start: 0, end: 1048576}}
                                - {name: content-length, present_match: false}
                              retry_host_predicate:
                                - name: envoy.retry_host_predicates.previous_hosts
                                  typed_config:
                                    "@type": type.googleapis.com/envoy.extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate
                      response_headers_to_remove:
                        - x-envoy-upstream-service-time  # a clock without the network's noise
                        - x-cache-replica
                        - location  # a redirect would name the replica
                      response_headers_to_add:
                        - header: {key: x-cache-scope, value: "%DYNAMIC_METADATA(saltgate:scope)%"}
                          append_action: OVERWRITE_IF_EXISTS_OR_ADD
                        - header:  # for audit tenants, where a replica answered; an empty value is left out
                            key: x-cache-replica
                            value: "%CEL(has(metadata.filter_metadata.saltgate) && has(metadata.filter_metadata.saltgate.audit) && response.code_details == 'via_upstream' ? upstream.address : '')%"

                http_filters:
                  # /healthz needs no key. It is 200 while a sidecar and a vLLM pass their active checks.
                  - name: envoy.filters.http.health_check
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.health_check.v3.HealthCheck
                      pass_through_mode: false
                      headers:
                        - &probe {name: ":method", string_match: {safe_regex: {regex: GET|HEAD}}}
                        - {name: ":path", string_match: {safe_regex: {regex: '/healthz(\?.*)?'}}}
                      cluster_min_healthy_percentages:
                        saltgate: {value: 1}
                        vllm: {value: 1}

                  # /readyz leaves vLLM out, so that a gateway stays in service and tells clients that vLLM is down.
                  - name: saltgate.readiness
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.health_check.v3.HealthCheck
                      pass_through_mode: false
                      headers:
                        - *probe
                        - {name: ":path", string_match: {safe_regex: {regex: '/readyz(\?.*)?'}}}
                      cluster_min_healthy_percentages:
                        saltgate: {value: 1}

                  # A shield for the sidecar, which must read a request before it knows whose it is. It is no quota: for
                  # that, give a tenant a `rate`. Envoy can't tell which header holds the real key, so each one that may is
                  # counted, as the sidecar reads it. A value of under 16 characters is taken for a placeholder, such as
                  # EMPTY, which many tenants send. Expressions are slow, so a matcher stands before each.
                  - name: saltgate.rate_limit
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.local_ratelimit.v3.LocalRateLimit
                      stat_prefix: credential
                      descriptors:  # EDIT if you have many workers: a burst of 6,000 requests, and then 200 a second
                        - entries: [{key: header_match, value: any}, {key: credential}]
                          token_bucket: {max_tokens: 6000, tokens_per_fill: 200, fill_interval: 1s}
                      max_dynamic_descriptors: 1000
                      rate_limits:
                        - actions:  # the usual spelling, which needs no expression
                            - header_value_match:
                                descriptor_value: any
                                headers:
                                  - {name: authorization, string_match: &usual {safe_regex: {regex: 'Bearer [!-~]{16,}'}}}
                            - request_headers: {header_name: authorization, descriptor_key: credential}
                        - actions:  # any other, such as with more spaces
                            - header_value_match:
                                descriptor_value: any
                                headers:
                                  - {name: authorization, string_match: *usual, invert_match: true}
                                  - {name: authorization, string_match: &bearer {safe_regex: {regex: '(?i:bearer) \s*[!-~]{16,}\s*'}}}
                            - extension:
                                name: authorization
                                typed_config:
                                  "@type": type.googleapis.com/envoy.extensions.rate_limit_descriptors.expr.v3.Descriptor
                                  descriptor_key: credential
                                  text: re.extract(request.headers['authorization'], r'\s([!-~]+)', r'Bearer \1')
                        - actions:
                            - header_value_match:
                                descriptor_value: any
                                headers:
                                  - {name: x-api-key, string_match: &key {safe_regex: {regex: '[!-~]{16,}'}}}
                            - extension:
                                name: x-api-key
                                typed_config:
                                  "@type": type.googleapis.com/envoy.extensions.rate_limit_descriptors.expr.v3.Descriptor
                                  descriptor_key: credential
                                  text: re.extract(request.headers['x-api-key'], '.+', r'Bearer \0')
                        - actions:
                            - header_value_match:
                                descriptor_value: any
                                headers:
                                  - {name: api-key, string_match: *key}
                            - extension:
                                name: api-key
                                typed_config:
                                  "@type": type.googleapis.com/envoy.extensions.rate_limit_descriptors.expr.v3.Descriptor
                                  descriptor_key: credential
                                  text: re.extract(request.headers['api-key'], '.+', r'Bearer \0')
                        - actions:  # a request without a key counts by its certificate, or else by its connection
                            - header_value_match:
                                descriptor_value: any
                                headers:
                                  - {name: authorization, string_match: *bearer, invert_match: true, treat_missing_header_as_empty: true}
                                  - {name: x-api-key, string_match: *key, invert_match: true, treat_missing_header_as_empty: true}
                                  - {name: api-key, string_match: *key, invert_match: true, treat_missing_header_as_empty: true}
                            - extension:
                                name: keyless
                                typed_config:
                                  "@type": type.googleapis.com/envoy.extensions.rate_limit_descriptors.expr.v3.Descriptor
                                  descriptor_key: credential
                                  text: "connection.mtls ? connection.sha256_peer_certificate_digest : source.address"
                      token_bucket: {max_tokens: 6000, tokens_per_fill: 200, fill_interval: 1s}  # Envoy demands one
                      always_consume_default_token_bucket: false
                      filter_enabled: {default_value: {numerator: 100}}
                      filter_enforced: {default_value: {numerator: 100}}
                      response_headers_to_add: [{header: {key: retry-after, value: "1"}}]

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
                      message_timeout: 60s  # the default of 200 ms is too short for a large body, or a burst of small ones
                      max_message_timeout: 120s  # what saltgate asks for when a body must wait for its turn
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

                # The path is logged without its query string, where a client might put a key. Long values are cut.
                access_log:
                  - name: envoy.access_loggers.stdout
                    filter:
                      not_health_check_filter: {}
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.access_loggers.stream.v3.StdoutAccessLog
                      log_format:
                        json_format:
                          time: "%START_TIME%"
                          request_id: "%CEL('x-request-id' in response.headers ? response.headers['x-request-id'] : request.id):64%"
                          method: "%REQ(:METHOD):16%"
                          path: "%PATH(NQ:ORIG_OR_PATH):256%"
                          status: "%RESPONSE_CODE%"
                          details: "%CEL(response.code_details):256%"
                          duration_ms: "%DURATION%"
                          upload_ms: "%REQUEST_DURATION%"
                          gateway_ms: "%COMMON_DURATION(DS_RX_END:US_TX_BEG:ms)%"
                          first_byte_ms: "%COMMON_DURATION(US_TX_BEG:US_RX_BEG:ms)%"
                          attempts: "%UPSTREAM_REQUEST_ATTEMPT_COUNT%"
                          tenant: "%CEL(metadata.filter_metadata['saltgate']['tenant']):256%"  # Envoy 1.36 can cut only this form
                          user: "%CEL(metadata.filter_metadata['saltgate']['user']):256%"
                          model: "%DYNAMIC_METADATA(saltgate:model)%"
                          replica: "%UPSTREAM_HOST%"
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

                    - filter:  # on a 426, clients fall back from a WebSocket at once
                        and_filter:
                          filters:
                            - &anthropic
                              header_filter:
                                header: {name: ":path", string_match: {contains: /v1/messages}}
                            - &upgrade
                              extension_filter:
                                name: envoy.access_loggers.extension_filters.cel
                                typed_config:
                                  "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
                                  expression: response.code_details == 'upgrade_failed'
                      status_code: 426
                      body:
                        inline_string: '{"type":"error","error":{"type":"invalid_request_error","message":"WebSockets are not served. Send a plain HTTP request."}}'
                    - filter: *upgrade
                      status_code: 426
                      body:
                        inline_string: '{"error":{"message":"WebSockets are not served. Send a plain HTTP request.","type":"invalid_request_error","param":null,"code":"upgrade_unsupported"}}'

                    - filter:  # the headers fitted Envoy's limits until Envoy and saltgate added theirs
                        and_filter:
                          filters:
                            - *anthropic
                            - &crowded
                              extension_filter:
                                name: envoy.access_loggers.extension_filters.cel
                                typed_config:
                                  "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
                                  expression: response.code_details.matches('(?i)^header_mutation.*exceed')
                      status_code: 431
                      body:
                        inline_string: '{"type":"error","error":{"type":"invalid_request_error","message":"The headers are too many or too long. Send fewer."}}'
                    - filter: *crowded
                      status_code: 431
                      body:
                        inline_string: '{"error":{"message":"The headers are too many or too long. Send fewer.","type":"invalid_request_error","param":null,"code":"refused_by_envoy"}}'

                    - filter:
                        and_filter:
                          filters:
                            - *anthropic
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
                            - &is429 {status_code_filter: {comparison: {op: EQ, value: {default_value: 429, runtime_key: saltgate.429}}}}
                      body:
                        inline_string: '{"type":"error","error":{"type":"rate_limit_error","message":"Too many requests. Retry shortly."}}'
                    - filter: *is429
                      body:
                        inline_string: '{"error":{"message":"Too many requests. Retry shortly.","type":"rate_limit_error","param":null,"code":"rate_limited"}}'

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

                    # All others, such as a 408 for a slow upload or an authentication filter's 401.
                    - filter:
                        and_filter:
                          filters:
                            - *anthropic
                            - &is4xx {status_code_filter: {comparison: {op: GE, value: {default_value: 400, runtime_key: saltgate.400}}}}
                      headers_to_add: &id  # for a request that was refused before it got an id
                        - {header: {key: x-request-id, value: "%UNIQUE_ID%"}, append_action: ADD_IF_ABSENT}
                      body_format_override:
                        json_format:
                          type: error
                          error: {type: invalid_request_error, message: &cause "Envoy refused this request: %RESPONSE_CODE_DETAILS%"}
                    - filter: *is4xx
                      headers_to_add: *id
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
      common_lb_config:  # by default, Envoy uses dead hosts too once half of them are dead
        healthy_panic_threshold: {value: 1}
      health_checks:
        - grpc_health_check: {}
          interval: 0.5s  # a draining sidecar waits for two of these
          no_traffic_interval: 0.5s
          timeout: 10s  # the check waits behind a burst of requests
          healthy_threshold: 1
          unhealthy_threshold: 1

    - name: vllm
      type: STRICT_DNS  # each address of each name is a replica
      dns_lookup_family: V4_PREFERRED
      dns_refresh_rate: 2s
      ignore_health_on_host_removal: true  # or a replica that has left DNS gets requests for as long as it is healthy
      lb_policy: MAGLEV
      load_assignment:
        cluster_name: vllm
        endpoints:
          - lb_endpoints:  # EDIT: vLLM's replicas, which nothing but Envoy may reach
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
      common_lb_config:
        healthy_panic_threshold: {value: 1}
        update_merge_window: 0s  # by default, a change in a replica's health can wait for a second
        consistent_hashing_lb_config: {hash_balance_factor: 300}  # a replica with three times the mean load passes requests on
      # Only this check ejects a replica. Were tenants' requests counted, a tenant could eject any replica with
      # requests that make it fail. Any status but 200 ejects it at once, and silence after 8 tries of 4 s, so that a
      # busy server stays. One long timeout wouldn't do: the idle_timeout above also closes a check's new connection.
      health_checks:
        - http_health_check:
            path: /health
            request_headers_to_add:  # the plugin answers a wrong key with 401, as it would every request
              - header: {key: authorization, value: "Bearer %ENVIRONMENT(VLLM_API_KEY)%"}
          interval: 2s
          no_traffic_interval: 2s
          timeout: 4s
          healthy_threshold: 1
          unhealthy_threshold: 8
          unhealthy_edge_interval: 0.1s  # between those tries, so that a replica that refuses connections is soon left
