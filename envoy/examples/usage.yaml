# Tenants' tokens, statuses and waits are counted, as `saltgate patch --usage --usage-address 127.0.0.1:9902` sets it up. It needs Envoy 1.40.
# Prometheus scrapes http://127.0.0.1:9902/stats/prometheus, which shows every tenant's name and use.
#
# Change the places marked EDIT here and in ../certificate.yaml, and run `saltgate check` on the result. This file has only
# its subject and what saltgate requires. ../envoy.yaml explains those parts, and adds health checks, a log and JSON errors.

node: {id: saltgate, cluster: saltgate}
admin: {address: {socket_address: {address: 127.0.0.1, port_value: 9901}}}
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
                        - match: {prefix: /}
                          route:
                            cluster: vllm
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
                          request_headers_to_remove: [accept-encoding]
                      response_headers_to_remove: [x-envoy-upstream-service-time, x-cache-replica, location]
                      response_headers_to_add:
                        - {header: {key: x-cache-scope, value: "%DYNAMIC_METADATA(saltgate:scope)%"}, append_action: OVERWRITE_IF_EXISTS_OR_ADD}
                        - header:
                            key: x-cache-replica
                            value: "%CEL(has(metadata.filter_metadata.saltgate) && has(metadata.filter_metadata.saltgate.audit) && response.code_details == 'via_upstream' ? upstream.address : '')%"
                http_filters:
                  - name: saltgate.rate_limit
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
                  - name: saltgate.gate
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBAC
                      rules:
                        policies:
                          admitted:
                            permissions: [{any: true}]
                            principals: [{sourced_metadata: {metadata_matcher: {filter: saltgate, path: [{key: admitted}], value: {bool_match: true}}}}]
                  - name: saltgate.usage
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua
                      default_source_code:
                        inline_string: |
                          -- Notes a request's tenant, and the model and the token counts as its reply goes by. Envoy's json_to_metadata would
                          -- hold a whole reply in memory, and fail one that exceeds the buffer. A stream is read as one JSON object after another.
                          -- Only these paths count: deeper in a reply, a client can have fields of the same names echoed.
                          local DETAILS = {cached_tokens = "cached"}
                          local USAGE = {
                            prompt_tokens = "input", completion_tokens = "output", prompt_tokens_details = DETAILS,
                            input_tokens = "input", output_tokens = "output", input_tokens_details = DETAILS,
                            cache_read_input_tokens = "read", cache_creation_input_tokens = "written",
                          }
                          local REPLY = {model = "model", usage = USAGE}
                          local TOP = {model = "model", usage = USAGE, message = REPLY, response = REPLY}
                          local QUOTE, BACKSLASH, COLON, COMMA, OBJECT, END_OBJECT, ARRAY, END_ARRAY = string.byte('"\\:,{}[]', 1, 8)

                          -- Envoy drops a dot at either end of a label, so two names could share a counter. Such a dot is written as %2E.
                          local function label(name)
                            local escaped = name:gsub("%%(2[5E])", "%%25%1"):gsub("^%.", "%%2E"):gsub("%.$", "%%2E")
                            return escaped
                          end

                          local function note_tenant(handle)
                            local metadata = handle:streamInfo():dynamicMetadata()
                            local marker = metadata:get("saltgate")
                            if marker and marker.tenant then metadata:set("usage", "tenant", label(marker.tenant)) end
                          end

                          local function publish(handle, seen)
                            local metadata = handle:streamInfo():dynamicMetadata()
                            local name = (seen.model or ""):match('"(.*)"') or ""
                            metadata:set("usage", "model", label((name:gsub('\\(["\\/])', "%1"))))
                            if not seen.input then return end
                            local function count(field) return tonumber(seen[field] or "") or 0 end
                            -- The messages API leaves what it read from the cache, or wrote to it, out of input_tokens.
                            metadata:set("usage", "prompt", string.format("%d", count("input") + count("read") + count("written")))
                            metadata:set("usage", "cached", string.format("%d", count("cached") + count("read")))
                            metadata:set("usage", "completion", string.format("%d", count("output")))
                          end

                          function envoy_on_request(handle)
                            note_tenant(handle)  -- the client may leave before there is a reply
                          end

                          function envoy_on_response(handle)
                            note_tenant(handle)  -- a request that the sidecar refused never came by
                            -- Only an endpoint that runs the model has a scope. There vLLM names the model; elsewhere it may echo the client.
                            local marker = handle:streamInfo():dynamicMetadata():get("saltgate")
                            if not (marker and marker.scope) or handle:headers():get(":status") ~= "200" then return end
                            local seen = {}  -- a stream's counts are running totals, so each replaces the one before
                            local fields, depth = {}, 0  -- for each open bracket, the table above that applies in it, if any
                            local quoted, escaped = false, false
                            local field  -- what those tables say of the value that is being read
                            local from, earlier = nil, ""  -- where a wanted key or value starts, and its part in earlier chunks
                            for chunk in handle:bodyChunks() do
                              local data, changed = chunk:getBytes(0, chunk:length()), false
                              for at = 1, #data do
                                local byte = data:byte(at)
                                if escaped then
                                  escaped = false
                                elseif quoted then
                                  quoted, escaped = byte ~= QUOTE, byte == BACKSLASH
                                elseif byte == QUOTE then
                                  quoted = depth > 0
                                elseif byte == OBJECT or byte == ARRAY then
                                  depth = depth + 1
                                  fields[depth] = byte == OBJECT and (depth == 1 and TOP or type(field) == "table" and field)
                                  field, from, earlier = nil, fields[depth] and at + 1, ""
                                elseif byte == COLON and from then
                                  field = fields[depth][(earlier .. data:sub(from, at - 1)):match('"(.*)"')]
                                  from, earlier = type(field) == "string" and at + 1, ""
                                elseif depth > 0 and (byte == COMMA or byte == END_OBJECT or byte == END_ARRAY) then
                                  if field and from then
                                    local value = earlier .. data:sub(from, at - 1)
                                    seen[field], changed = value, changed or seen[field] ~= value
                                  end
                                  if byte ~= COMMA then depth = depth - 1 end
                                  field, from, earlier = nil, byte == COMMA and fields[depth] and at + 1, ""
                                end
                              end
                              if from then from, earlier = 1, earlier .. data:sub(from) end
                              if changed then publish(handle, seen) end  -- at once, because the client may leave before the end
                            end
                          end
                  - name: envoy.filters.http.router
                    typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router}
                access_log:
                  - name: envoy.access_loggers.stats
                    filter:
                      extension_filter:
                        name: envoy.access_loggers.extension_filters.cel
                        typed_config:
                          "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
                          expression: "'usage' in metadata.filter_metadata && 'model' in metadata.filter_metadata.usage"
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.access_loggers.stats.v3.Config
                      stats_scope: {prefix: saltgate, max_counters: 100000}
                      counters:
                        - stat:
                            name: prompt_tokens_total
                            tags:
                              - {name: tenant, value_format: "%DYNAMIC_METADATA(usage:tenant)%"}
                              - {name: model, value_format: "%DYNAMIC_METADATA(usage:model)%"}
                          value_format: "%CEL('prompt' in metadata.filter_metadata.usage ? metadata.filter_metadata.usage.prompt : '0')%"
                        - stat:
                            name: cached_tokens_total
                            tags:
                              - {name: tenant, value_format: "%DYNAMIC_METADATA(usage:tenant)%"}
                              - {name: model, value_format: "%DYNAMIC_METADATA(usage:model)%"}
                          value_format: "%CEL('prompt' in metadata.filter_metadata.usage ? metadata.filter_metadata.usage.cached : '0')%"
                        - stat:
                            name: completion_tokens_total
                            tags:
                              - {name: tenant, value_format: "%DYNAMIC_METADATA(usage:tenant)%"}
                              - {name: model, value_format: "%DYNAMIC_METADATA(usage:model)%"}
                          value_format: "%CEL('prompt' in metadata.filter_metadata.usage ? metadata.filter_metadata.usage.completion : '0')%"
                        - stat:
                            name: replies_total
                            tags:
                              - {name: tenant, value_format: "%DYNAMIC_METADATA(usage:tenant)%"}
                              - {name: model, value_format: "%DYNAMIC_METADATA(usage:model)%"}
                          value_fixed: 1
                        - stat:
                            name: replies_without_usage_total
                            tags:
                              - {name: tenant, value_format: "%DYNAMIC_METADATA(usage:tenant)%"}
                              - {name: model, value_format: "%DYNAMIC_METADATA(usage:model)%"}
                          value_format: "%CEL('prompt' in metadata.filter_metadata.usage ? '0' : '1')%"
                  - name: saltgate.requests
                    filter:
                      extension_filter:
                        name: envoy.access_loggers.extension_filters.cel
                        typed_config:
                          "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
                          expression: "'usage' in metadata.filter_metadata"
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.access_loggers.stats.v3.Config
                      stats_scope: {prefix: saltgate, max_counters: 100000}
                      counters:
                        - stat:
                            name: requests_total
                            tags:
                              - {name: tenant, value_format: "%DYNAMIC_METADATA(usage:tenant)%"}
                              - {name: status, value_format: "%RESPONSE_CODE%"}
                          value_fixed: 1
                  - name: saltgate.first_byte
                    filter:
                      extension_filter:
                        name: envoy.access_loggers.extension_filters.cel
                        typed_config:
                          "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
                          expression: "'usage' in metadata.filter_metadata && 'scope' in metadata.filter_metadata.saltgate && (!has(response.code) || response.code in [0, 200])"
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.access_loggers.stats.v3.Config
                      stats_scope: {prefix: saltgate, max_histograms: 5000}
                      histograms:
                        - stat:
                            name: first_byte_milliseconds
                            tags:
                              - {name: tenant, value_format: "%DYNAMIC_METADATA(usage:tenant)%"}
                              - name: stream
                                value_format: "%CEL('content-type' in response.headers && response.headers['content-type'].startsWith('text/event-stream') ? 'true' : 'false')%"
                          unit: Milliseconds
                          value_format: "%COALESCE({\"operators\": [{\"command\": \"COMMON_DURATION\", \"param\": \"DS_RX_BEG:US_RX_BODY_BEG:ms\"}, \"DURATION\"]})%"
    - name: saltgate-metrics
      enable_reuse_port: false
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: metrics
                request_headers_timeout: 30s
                common_http_protocol_options: {idle_timeout: 120s}
                route_config:
                  virtual_hosts:
                    - name: metrics
                      domains: ["*"]
                      routes:
                        - match: {path: /stats/prometheus, headers: [{name: ":method", string_match: {exact: GET}}]}
                          route: {cluster: envoy_admin}
                http_filters:
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
      address: {socket_address: {address: "127.0.0.1", port_value: 9902}}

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
    - name: envoy_admin
      load_assignment:
        cluster_name: envoy_admin
        endpoints: [{lb_endpoints: [{endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 9901}}}}]}]
