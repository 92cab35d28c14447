# Limits requests by the client's address, in place of saltgate's own shield. Each Envoy counts for itself.
# Behind a load balancer, all clients have its address unless you set xff_num_trusted_hops or use the PROXY protocol.
#
# Change the places marked EDIT here and in ../certificate.yaml. Then let patch add the rest of what saltgate needs:
#
#     saltgate patch rate-limits.yaml --cluster vllm >envoy.yaml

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
                  - name: saltgate.limit_by_address  # before saltgate, so that a flood without a key never reaches it
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.local_ratelimit.v3.LocalRateLimit
                      stat_prefix: by_address
                      rate_limits: [{actions: [{remote_address: {}}]}]
                      descriptors:  # an entry without a value gives each address a bucket of its own
                        - entries: [{key: remote_address}]
                          token_bucket: {max_tokens: 100, tokens_per_fill: 100, fill_interval: 1s}  # EDIT: the burst, and the rate
                      max_dynamic_descriptors: 10000  # past this many, the least recently used bucket is forgotten
                      token_bucket: {max_tokens: 100, tokens_per_fill: 100, fill_interval: 1s}  # for requests with no address
                      always_consume_default_token_bucket: false
                      filter_enabled: {default_value: {numerator: 100}, runtime_key: saltgate.by_address.enabled}
                      filter_enforced: {default_value: {numerator: 100}, runtime_key: saltgate.by_address.enforced}
                      response_headers_to_add: [{header: {key: retry-after, value: "1"}}]
                  - name: envoy.filters.http.ext_proc
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                      grpc_service:
                        envoy_grpc: {cluster_name: saltgate}
                        initial_metadata:
                          - {key: saltgate-tenant, value: api-key}
                          - {key: saltgate-open, value: models}
                  - name: envoy.filters.http.router
                    typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router}

  clusters:
    - name: vllm
      type: STRICT_DNS
      load_assignment:
        cluster_name: vllm
        endpoints: [{lb_endpoints: [{endpoint: {address: {socket_address: {address: vllm, port_value: 8000}}}}]}]  # EDIT
