# Two replicas behind the default host. The portal has a host of its own, and errors are pages.
static_resources:
  clusters:
    - name: llm
      type: STRICT_DNS
      lb_policy: LEAST_REQUEST
      http_protocol_options: {}
      common_http_protocol_options:
        idle_timeout: 3s
      health_checks:
        - {timeout: 5s, interval: 1s, healthy_threshold: 1, unhealthy_threshold: 3, http_health_check: {path: /health}}
      load_assignment:
        cluster_name: llm
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 8001}}}
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 8002}}}
    - name: portal
      load_assignment:
        cluster_name: portal
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 8080}}}
  listeners:
    - address:
        socket_address: {address: 127.0.0.1, port_value: 10000}
      default_filter_chain:
        filters:
          - name: envoy.filters.network.http_connection_manager
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
              stat_prefix: ingress
              use_remote_address: true
              local_reply_config:
                body_format:
                  content_type: text/html
                  text_format_source:
                    inline_string: |
                      <h1>Sorry</h1>
                      <p>%RESPONSE_CODE% %LOCAL_REPLY_BODY%</p>

              http_filters:
                - name: envoy.filters.http.cors
                  typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.cors.v3.Cors}
                - name: envoy.filters.http.router
                  typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router}
              route_config:
                virtual_hosts:
                  - name: portal
                    domains: [portal.example.com]
                    routes:
                      - match: {prefix: /old/}
                        redirect: {prefix_rewrite: /new/}
                      - match: {prefix: /}
                        route: {cluster: portal}
                  - name: api
                    domains: ["*"]
                    routes:
                      -
                        name: models
                        match:
                          prefix: /
                        route:
                          cluster: llm
                          timeout: 900s
                          hash_policy:
                            - connection_properties: {source_ip: true}
