# What requirements/usage.py adds to a config, besides the script in usage.lua.

logger:
  name: envoy.access_loggers.stats
  filter:
    extension_filter:
      name: envoy.access_loggers.extension_filters.cel
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
        expression: "'usage' in metadata.filter_metadata"
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.access_loggers.stats.v3.Config
    stats_scope: {prefix: saltgate, max_counters: 100000}
    counters:
      - stat:
          name: prompt_tokens_total
          tags: &labels
            - {name: tenant, value_format: "%DYNAMIC_METADATA(usage:tenant)%"}
            - {name: model, value_format: "%DYNAMIC_METADATA(usage:model)%"}
        value_format: "%CEL('prompt' in metadata.filter_metadata.usage ? metadata.filter_metadata.usage.prompt : '0')%"
      - stat: {name: cached_tokens_total, tags: *labels}
        value_format: "%CEL('prompt' in metadata.filter_metadata.usage ? metadata.filter_metadata.usage.cached : '0')%"
      - stat: {name: completion_tokens_total, tags: *labels}
        value_format: "%CEL('prompt' in metadata.filter_metadata.usage ? metadata.filter_metadata.usage.completion : '0')%"
      - stat: {name: replies_total, tags: *labels}
        value_fixed: 1
      - stat: {name: replies_without_usage_total, tags: *labels}
        value_format: "%CEL('prompt' in metadata.filter_metadata.usage ? '0' : '1')%"

listener:
  name: saltgate-metrics
  enable_reuse_port: false  # or a second gateway would share the port in silence
  filter_chains:
    - filters:
        - name: envoy.filters.network.http_connection_manager
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
            stat_prefix: metrics
            request_headers_timeout: 30s
            common_http_protocol_options: {idle_timeout: 120s}
            route_config:
              virtual_hosts:
                - name: metrics
                  domains: ["*"]
                  routes:  # the admin's other pages can stop Envoy and show its config
                    - match: {path: /stats/prometheus, headers: [{name: ":method", string_match: {exact: GET}}]}
                      route: {cluster: envoy_admin}
            http_filters:
              - name: envoy.filters.http.router
                typed_config:
                  "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

cluster:
  name: envoy_admin
  load_assignment: {cluster_name: envoy_admin}
