# An edge proxy with JWTs, two models that Envoy tells apart by the body, retries of its own, and a portal.
admin:
  address:
    socket_address: {address: 127.0.0.1, port_value: 21901}
static_resources:
  listeners:
  - name: https
    address:
      socket_address: {address: 127.0.0.1, port_value: 21443}
    per_connection_buffer_limit_bytes: 8388608
    filter_chains:
    - transport_socket:
        name: envoy.transport_sockets.tls
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext
          common_tls_context:
            alpn_protocols: [h2, http/1.1]
            tls_certificates:
            - certificate_chain: {filename: tls.crt}
              private_key: {filename: tls.key}
      filters:
      - name: envoy.filters.network.http_connection_manager
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: edge
          use_remote_address: true
          normalize_path: true
          merge_slashes: true
          always_set_request_id_in_response: true
          access_log:
          - name: envoy.access_loggers.file
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.access_loggers.file.v3.FileAccessLog
              path: access.log
              log_format:
                json_format:
                  time: "%START_TIME%"
                  request_id: "%REQ(X-REQUEST-ID)%"
                  path: "%REQ(:PATH)%"
                  status: "%RESPONSE_CODE%"
                  details: "%RESPONSE_CODE_DETAILS%"
                  ms: "%DURATION%"
                  upstream: "%UPSTREAM_HOST%"
                  org: "%DYNAMIC_METADATA(envoy.filters.http.jwt_authn:claims:org_id)%"
          route_config:
            name: edge
            virtual_hosts:
            - name: edge
              domains: ["*"]
              routes:
              # the 70B model, chosen by the body's "model"
              - name: llm-large
                match:
                  prefix: /v1/
                  dynamic_metadata:
                  - filter: llm
                    path: [{key: model}]
                    value: {string_match: {prefix: large}}
                route:
                  cluster: llm_large
                  timeout: 600s
                  retry_policy: {retry_on: "connect-failure,reset,5xx", num_retries: 2}
              - name: llm-small
                match: {prefix: /v1/}
                route:
                  cluster: llm_small
                  timeout: 600s
                  retry_policy: {retry_on: "connect-failure,reset,5xx", num_retries: 2}
              - name: portal
                match: {prefix: /}
                route: {cluster: portal, timeout: 15s}
          http_filters:
          - name: envoy.filters.http.jwt_authn
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.jwt_authn.v3.JwtAuthentication
              providers:
                idp:
                  issuer: https://idp.example.com
                  audiences: [llm]
                  local_jwks: {filename: jwks.json}
                  from_headers:
                  - {name: Authorization, value_prefix: "Bearer "}
                  - {name: x-api-key}   # Anthropic SDK
                  payload_in_metadata: claims
                  claim_to_headers:
                  - {header_name: x-org-id, claim_name: org_id}
              rules:
              - match: {prefix: /v1/}
                requires: {provider_name: idp}
          - name: envoy.filters.http.json_to_metadata
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.json_to_metadata.v3.JsonToMetadata
              request_rules:
                rules:
                - selectors: [{key: model}]
                  on_present: {metadata_namespace: llm, key: model}
          - name: envoy.filters.http.router
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
  - name: llm_small
    connect_timeout: 2s
    lb_policy: LEAST_REQUEST
    health_checks:
    - {timeout: 2s, interval: 2s, unhealthy_threshold: 3, healthy_threshold: 1, http_health_check: {path: /health}}
    load_assignment:
      cluster_name: llm_small
      endpoints:
      - lb_endpoints:
        - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 21001}}}
        - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 21002}}}
        - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 21003}}}
  - name: llm_large
    connect_timeout: 2s
    lb_policy: LEAST_REQUEST
    health_checks:
    - {timeout: 2s, interval: 2s, unhealthy_threshold: 3, healthy_threshold: 1, http_health_check: {path: /health}}
    load_assignment:
      cluster_name: llm_large
      endpoints:
      - lb_endpoints:
        - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 21011}}}
        - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 21012}}}
  - name: portal
    connect_timeout: 2s
    load_assignment:
      cluster_name: portal
      endpoints:
      - lb_endpoints:
        - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 21080}}}
