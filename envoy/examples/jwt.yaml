# The tenant and the user come from claims of a JWT, and each user has a cache of their own.
# Both claims must be strings: a missing, empty or numeric one is no identity.
#
# Change the places marked EDIT here and in ../certificate.yaml. Then let patch add the rest of what saltgate needs:
#
#     saltgate patch jwt.yaml --cluster vllm >envoy.yaml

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
                http_filters:
                  - name: envoy.filters.http.jwt_authn
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.jwt_authn.v3.JwtAuthentication
                      providers:
                        idp:
                          issuer: https://idp.example.com  # EDIT
                          audiences: [llm]
                          local_jwks: {filename: /etc/saltgate/jwks.json}  # or remote_jwks
                          from_headers: [{name: authorization, value_prefix: "Bearer "}]  # not from the query string, which vLLM logs
                          payload_in_metadata: jwt  # not claim_to_headers: a client can forge a header
                      rules: [{match: {prefix: /}, requires: {provider_name: idp}}]
                  - name: envoy.filters.http.ext_proc
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                      grpc_service:
                        envoy_grpc: {cluster_name: saltgate}
                        initial_metadata:
                          - {key: saltgate-tenant, value: "metadata:envoy.filters.http.jwt_authn jwt org"}  # namespace, then keys
                          - {key: saltgate-user, value: "metadata:envoy.filters.http.jwt_authn jwt sub"}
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
