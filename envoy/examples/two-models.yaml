# Two models on two clusters, chosen by the body's `model` as saltgate read it, which is as vLLM reads it.
# Envoy matches the routes twice: before saltgate, for saltgate's settings, and after it, for the cluster.
# So a route that matches on the marker can't have settings of its own. Both clusters have the gate.
#
# Lines without a comment are explained in ../envoy.yaml. Take /healthz, the access log, JSON errors, and the
# replicas' health checks and retries from there.
static_resources:
  listeners:
  - name: https
    address: {socket_address: {address: 0.0.0.0, port_value: 8443}}
    per_connection_buffer_limit_bytes: 33554432
    filter_chains:
    - filters:
      - name: envoy.filters.network.http_connection_manager
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          http_filters:
          - name: envoy.filters.http.ext_proc
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
              route_cache_action: CLEAR  # match the routes again once the marker is set
              grpc_service:
                initial_metadata:
                - {key: saltgate-scope, value: tenant}
                - {key: saltgate-open, value: models}
                envoy_grpc: {cluster_name: saltgate}
                retry_policy: {retry_on: "connect-failure,refused-stream,reset,unavailable,cancelled,internal", num_retries: 30, retry_back_off: {base_interval: 0.025s, max_interval: 0.5s}}
              metadata_options:
                receiving_namespaces: {untyped: [saltgate]}
              processing_mode: {request_header_mode: SEND, request_body_mode: BUFFERED, response_header_mode: SKIP}
              status_on_error: {code: ServiceUnavailable}
              message_timeout: 10s
          - name: saltgate.gate
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBAC
              rules: {policies: {admitted: {permissions: [{any: true}], principals: [{sourced_metadata: {metadata_matcher: {filter: saltgate, path: [{key: admitted}], value: {bool_match: true}}}}]}}}
          - {name: envoy.filters.http.router, typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router}}
          route_config:
            virtual_hosts:
            - name: all
              domains: ["*"]
              routes:
              # Each cluster knows only its own models, so the list stands here. It comes after the gate, so it needs
              # a key. A tenant with `models` gets its own list from saltgate instead.
              - match: {path: /v1/models}
                direct_response:
                  status: 200
                  body:
                    inline_string: |  # EDIT
                      {"object": "list", "data": [
                        {"id": "small", "object": "model", "created": 0, "owned_by": "vllm"},
                        {"id": "large", "object": "model", "created": 0, "owned_by": "vllm"}]}
                response_headers_to_add: [{header: {key: content-type, value: application/json}, append_action: OVERWRITE_IF_EXISTS_OR_ADD}]
              - match:
                  prefix: /
                  dynamic_metadata: [{filter: saltgate, path: [{key: model}], value: {string_match: {exact: large}}}]  # EDIT
                route: {cluster: vllm-large, timeout: 0s, hash_policy: &affinity [{header: {header_name: x-saltgate-affinity}}]}
              - match: {prefix: /}  # any other model, and every request before the marker is set
                route: {cluster: vllm, timeout: 0s, hash_policy: *affinity}
              response_headers_to_remove: [x-cache-replica, location]
              response_headers_to_add:
              - {header: {key: x-cache-scope, value: "%DYNAMIC_METADATA(saltgate:scope)%"}, append_action: OVERWRITE_IF_EXISTS_OR_ADD}
              - header: {key: x-cache-replica, value: "%CEL(has(metadata.filter_metadata.saltgate) && has(metadata.filter_metadata.saltgate.audit) && response.code_details == 'via_upstream' ? upstream.address : '')%"}
          stat_prefix: https
          use_remote_address: true
          http2_protocol_options: {initial_stream_window_size: 41943040, initial_connection_window_size: 41943040}
          normalize_path: true
          merge_slashes: true
          path_with_escaped_slashes_action: REJECT_REQUEST
          request_timeout: 300s
          stream_idle_timeout: 3600s
      transport_socket:
        name: envoy.transport_sockets.tls
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext
          common_tls_context:
            alpn_protocols: [h2, http/1.1]
            tls_certificates: [{certificate_chain: {filename: /etc/saltgate/tls/tls.crt}, private_key: {filename: /etc/saltgate/tls/tls.key}}]

  clusters:
  - name: saltgate
    load_assignment: {cluster_name: saltgate, endpoints: [{lb_endpoints: [{endpoint: {address: {pipe: {path: /run/saltgate/sidecar.sock}}}}]}]}
    circuit_breakers: &breakers {thresholds: [{max_connections: 100000, max_pending_requests: 100000, max_requests: 100000, max_retries: 100000}]}
    health_checks: [{grpc_health_check: {}, interval: 0.5s, no_traffic_interval: 0.5s, timeout: 2s, healthy_threshold: 1, unhealthy_threshold: 1}]
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        explicit_http_config: {http2_protocol_options: {}}
  - name: vllm
    type: STRICT_DNS
    ignore_health_on_host_removal: true
    lb_policy: MAGLEV
    common_lb_config: &balance {healthy_panic_threshold: {value: 1}, update_merge_window: 0s, consistent_hashing_lb_config: {hash_balance_factor: 200}}
    load_assignment: {cluster_name: vllm, endpoints: [{lb_endpoints: [{endpoint: {address: {socket_address: {address: vllm, port_value: 8000}}}}]}]}
    circuit_breakers: *breakers
    typed_extension_protocol_options: &gated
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
        - {name: envoy.filters.http.upstream_codec, typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.upstream_codec.v3.UpstreamCodec}}
  - name: vllm-large
    type: STRICT_DNS
    ignore_health_on_host_removal: true
    lb_policy: MAGLEV
    common_lb_config: *balance
    load_assignment: {cluster_name: vllm-large, endpoints: [{lb_endpoints: [{endpoint: {address: {socket_address: {address: vllm-large, port_value: 8000}}}}]}]}
    circuit_breakers: *breakers
    typed_extension_protocol_options: *gated  # the same gate
