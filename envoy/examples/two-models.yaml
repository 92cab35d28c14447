# Two models on two clusters, chosen by the body's `model` as saltgate read it, which is as vLLM reads it.
# Envoy matches the routes twice: before saltgate, for saltgate's settings, and after it, for the cluster.
# So a route that matches on the marker can't have settings of its own.
# Give `saltgate serve` an --upstream for each cluster, so that it can list the models of both.
#
# Change the places marked EDIT here and in ../certificate.yaml. Then let patch add the rest of what saltgate needs:
#
#     saltgate patch two-models.yaml --cluster vllm --cluster vllm-large >envoy.yaml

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
                        # EDIT: the model. Any other, and every request before the marker is set, takes the next route.
                        - match: {prefix: /, dynamic_metadata: [{filter: saltgate, path: [{key: model}], value: {string_match: {exact: large}}}]}
                          route: {cluster: vllm-large}
                        - match: {prefix: /}
                          route: {cluster: vllm}
                http_filters:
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
    - name: vllm-large
      type: STRICT_DNS
      load_assignment:
        cluster_name: vllm-large
        endpoints: [{lb_endpoints: [{endpoint: {address: {socket_address: {address: vllm-large, port_value: 8000}}}}]}]  # EDIT
