# saltgate, both gates and the limits, for an Istio ingress gateway. docs/control-planes.md has the steps.
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata: {name: saltgate, namespace: istio-ingress}  # EDIT: the namespace of the gateway's pods
spec:
  workloadSelector:
    labels: {istio: ingress}  # EDIT: the gateway's pods
  configPatches:
    - applyTo: CLUSTER
      match: {context: GATEWAY}
      patch:
        operation: ADD
        value:
          name: saltgate
          type: STATIC
          load_assignment:
            cluster_name: saltgate
            endpoints:
              - lb_endpoints:  # one for each of the sidecar's --workers
                  - endpoint: {address: {pipe: {path: /run/saltgate/sidecar.sock}}}
          typed_extension_protocol_options:
            envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
              "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
              explicit_http_config: {http2_protocol_options: {}}
          circuit_breakers:
            thresholds:
              - {max_connections: 100000, max_pending_requests: 100000, max_requests: 100000, max_retries: 100000}

    # Istio skips an insert in silence when its anchor is missing, and INSERT_FIRST needs none.
    # The gate is inserted first, so that it ends up behind ext_proc. Both do nothing until a route turns them on.
    - applyTo: HTTP_FILTER
      match: &manager
        context: GATEWAY
        listener:
          filterChain:
            filter: {name: envoy.filters.network.http_connection_manager}
      patch:
        operation: INSERT_FIRST
        value:
          name: saltgate.gate
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBAC
    - applyTo: HTTP_FILTER
      match: *manager
      patch:
        operation: INSERT_FIRST
        value:
          name: saltgate.ext_proc  # Istio's endpoint picker takes the name envoy.filters.http.ext_proc
          disabled: true
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
            grpc_service:
              envoy_grpc: {cluster_name: saltgate}
              initial_metadata:  # EDIT: saltgate's settings. A value may not be empty or hold a percent sign.
                - {key: saltgate-deployment, value: prod}
                - {key: saltgate-tenant, value: api-key}
                - {key: saltgate-scope, value: tenant}
                - {key: saltgate-open, value: models}
              retry_policy:  # bridges a restart of the sidecar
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

    - applyTo: HTTP_ROUTE
      match:
        context: GATEWAY
        routeConfiguration:
          vhost:
            route: {name: saltgate-vllm}
      patch:
        operation: MERGE
        value:
          typed_per_filter_config:
            saltgate.ext_proc:
              "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExtProcPerRoute
              overrides: {}
            saltgate.gate:
              "@type": type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBACPerRoute
              rbac:
                rules:
                  action: ALLOW
                  policies:
                    admitted:
                      permissions: [{any: true}]
                      principals:
                        - sourced_metadata:
                            metadata_matcher: {filter: saltgate, path: [{key: admitted}], value: {bool_match: true}}
          response_headers_to_remove:
            - x-envoy-upstream-service-time  # a clock without the network's noise
            - x-cache-replica
            - location  # a redirect would name the replica
          response_headers_to_add:
            - header: {key: x-cache-scope, value: "%DYNAMIC_METADATA(saltgate:scope)%"}
              append_action: OVERWRITE_IF_EXISTS_OR_ADD
            - header:  # for audit tenants; an empty value is left out
                key: x-cache-replica
                value: "%CEL(has(metadata.filter_metadata.saltgate) && has(metadata.filter_metadata.saltgate.audit) && response.code_details == 'via_upstream' ? upstream.address : '')%"

    # The second gate. It stops what comes by a route of another name, to any port or subset of the Service.
    - applyTo: CLUSTER
      match:
        context: GATEWAY
        cluster: {service: vllm.llm.svc.cluster.local}  # EDIT: vLLM's Service
      patch:
        operation: MERGE
        value:
          common_lb_config:
            consistent_hashing_lb_config: {hash_balance_factor: 300}  # a replica with twice the mean load passes requests on
          typed_extension_protocol_options:
            envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
              "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
              explicit_http_config: {http_protocol_options: {}}
              common_http_protocol_options: {idle_timeout: 4s}  # vLLM closes an idle connection after 5 s
              http_filters:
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

    # The largest body: 32 MiB on HTTP/1.1, and a margin on HTTP/2. These two apply to every application on the gateway.
    - applyTo: LISTENER
      match: {context: GATEWAY}
      patch:
        operation: MERGE
        value: {per_connection_buffer_limit_bytes: 33554432}
    - applyTo: NETWORK_FILTER
      match: *manager
      patch:
        operation: MERGE
        value:
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
            http2_protocol_options: {initial_stream_window_size: 41943040, initial_connection_window_size: 41943040}
