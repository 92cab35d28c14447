# Callers of the model show a JWT. The blog is open to all.
static_resources:
  listeners:
  - name: main
    address:
      socket_address:
        address: 127.0.0.1
        port_value: 10000
    filter_chains:
    - filters:
      - name: envoy.filters.network.http_connection_manager
        typed_config:
          '@type': type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          codec_type: HTTP1
          stat_prefix: main
          http_filters:
          - name: envoy.filters.http.jwt_authn
            typed_config:
              '@type': type.googleapis.com/envoy.extensions.filters.http.jwt_authn.v3.JwtAuthentication
              providers:
                company:
                  issuer: https://login.example.com
                  audiences:
                  - models
                  local_jwks:
                    filename: /etc/envoy/jwks.json
                  payload_in_metadata: claims
              rules:
              - match:
                  prefix: /ai/
                requires:
                  provider_name: company
          - name: envoy.filters.http.router
            typed_config:
              '@type': type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
          route_config:
            virtual_hosts:
            - name: main
              domains:
              - '*'
              routes:
              - match:
                  prefix: /ai/v1/
                route:
                  prefix_rewrite: /v1/
                  weighted_clusters:
                    clusters:
                    - name: llm
                      weight: 100
              - match:
                  prefix: /
                route:
                  cluster: blog
  clusters:
  - name: llm
    load_assignment:
      cluster_name: llm
      endpoints:
      - lb_endpoints:
        - endpoint:
            address:
              socket_address:
                address: 127.0.0.1
                port_value: 8001
  - name: blog
    load_assignment:
      cluster_name: blog
      endpoints:
      - lb_endpoints:
        - endpoint:
            address:
              socket_address:
                address: 127.0.0.1
                port_value: 8080
