# A browser app on another origin calls the API. Each person should have a key of their own: the page can read it.
#
# Change the places marked EDIT here and in ../certificate.yaml. Then let patch add the rest of what saltgate needs:
#
#     saltgate patch browser.yaml --cluster vllm >envoy.yaml

node: {id: saltgate, cluster: saltgate}
static_resources:
  listeners:
    - name: https
      address: {socket_address: {address: 0.0.0.0, port_value: 8443}}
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
                route_config:
                  virtual_hosts:
                    - name: all
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          route: {cluster: vllm}
                      typed_per_filter_config:
                        envoy.filters.http.cors:
                          "@type": type.googleapis.com/envoy.extensions.filters.http.cors.v3.CorsPolicy
                          allow_origin_string_match: [{exact: "https://app.example.com"}]  # EDIT
                          allow_methods: GET, POST
                          allow_headers: authorization, *  # the wildcard covers the SDKs' headers and x-cache-*, but not authorization
                          expose_headers: x-cache-scope, retry-after
                http_filters:
                  - name: envoy.filters.http.cors  # before saltgate, which would answer a preflight with 404
                    typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.cors.v3.Cors}
                  - name: envoy.filters.http.ext_proc
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                      grpc_service:
                        envoy_grpc: {cluster_name: saltgate}
                        initial_metadata:
                          - {key: saltgate-tenant, value: api-key}
                          - {key: saltgate-scope, value: user}
                          - {key: saltgate-open, value: models}
                  - name: envoy.filters.http.router
                    typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router}

  clusters:
    - name: vllm
      type: STRICT_DNS
      load_assignment:
        cluster_name: vllm
        endpoints: [{lb_endpoints: [{endpoint: {address: {socket_address: {address: vllm, port_value: 8000}}}}]}]  # EDIT
