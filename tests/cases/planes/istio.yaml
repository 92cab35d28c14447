# Written by hand: the shape that Istio would emit for an ingress gateway with the chart's route and a second
# application. Routes and endpoints are static here, where it uses RDS and EDS. tests/chart/test_planes.py fills each
# $name from the shipped resources, and then applies their EnvoyFilter.
# The istio.* filters exist only in Istio's build of Envoy, so they are marked optional, and a stock Envoy skips them.
static_resources:
  listeners:
    - name: 0.0.0.0_443
      filter_chains:
        - transport_socket:
            name: envoy.transport_sockets.tls
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext
              common_tls_context: {alpn_protocols: [h2, http/1.1]}
          filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: outbound_0.0.0.0_443
                use_remote_address: true
                normalize_path: true
                path_with_escaped_slashes_action: KEEP_UNCHANGED
                stream_idle_timeout: 0s
                upgrade_configs: [{upgrade_type: websocket}]
                http_filters:
                  - name: istio.metadata_exchange
                    is_optional: true
                    typed_config:
                      "@type": &struct type.googleapis.com/udpa.type.v1.TypedStruct
                      type_url: type.googleapis.com/io.istio.http.peer_metadata.Config
                  - name: envoy.filters.http.grpc_stats
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.grpc_stats.v3.FilterConfig
                      emit_filter_state: true
                      stats_for_all_methods: false
                  - name: istio.alpn
                    is_optional: true
                    typed_config: {"@type": *struct, type_url: type.googleapis.com/istio.envoy.config.filter.http.alpn.v2alpha1.FilterConfig}
                  - name: envoy.filters.http.fault
                    typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.fault.v3.HTTPFault}
                  - name: envoy.filters.http.cors
                    typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.cors.v3.Cors}
                  - name: istio.stats
                    is_optional: true
                    typed_config: {"@type": *struct, type_url: type.googleapis.com/stats.PluginConfig}
                  - name: envoy.filters.http.router
                    typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router}
                route_config:
                  ignore_port_in_host_matching: true
                  virtual_hosts:
                    - name: llm.example.com:443
                      domains: [127.0.0.1]
                      routes:
                        - name: $route
                          match: {prefix: /}
                          route:
                            cluster: $cluster
                            timeout: 0s
                            hash_policy: [{header: {header_name: $affinity}}]
                            retry_policy: {retry_on: $retry_on, num_retries: 4}
                    - name: shop
                      domains: [shop.example.com]
                      routes:
                        - name: $route  # the same as ours, which must not get it saltgate
                          match: {prefix: /}
                          route: {cluster: shop, timeout: 0s}
  clusters:
    - name: $cluster
      load_assignment: {cluster_name: $cluster}
      lb_policy: MAGLEV
      circuit_breakers:
        thresholds: [{max_connections: 4294967295, max_pending_requests: 4294967295, max_requests: 4294967295, max_retries: 4294967295}]
    - name: shop
      load_assignment: {cluster_name: shop}
