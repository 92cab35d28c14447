# An Envoy without saltgate, for docs/walkthrough.md. It serves vLLM under /llm/, and a home page.
static_resources:
  listeners:
    - name: edge
      address:
        socket_address: {address: 127.0.0.1, port_value: 10000}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: edge
                route_config:
                  virtual_hosts:
                    - name: all
                      domains: ["*"]
                      routes:
                        - match: {prefix: /llm/}
                          route: {cluster: vllm, prefix_rewrite: /}
                        - match: {prefix: /}
                          direct_response: {status: 200, body: {inline_string: "The home page\n"}}
                http_filters:
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

  clusters:
    - name: vllm
      load_assignment:
        cluster_name: vllm
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 8000}}}
