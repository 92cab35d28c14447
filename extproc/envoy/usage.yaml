# What requirements/usage.py adds to a config, besides the script in usage.lua.

loggers:  # each has a limit of its own, so that one can't use up another's
  - name: envoy.access_loggers.stats
    filter:
      extension_filter:
        name: envoy.access_loggers.extension_filters.cel
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
          expression: "'usage' in metadata.filter_metadata && 'model' in metadata.filter_metadata.usage"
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

  - name: saltgate.requests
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
            name: requests_total
            tags:
              - {name: tenant, value_format: "%DYNAMIC_METADATA(usage:tenant)%"}
              - {name: status, value_format: "%RESPONSE_CODE%"}
          value_fixed: 1

  # Only requests that run the model count, and no errors: quick refusals would hide a long wait. A request that ends
  # without a byte of the body counts with its whole duration, or the longest waits would be the ones left out.
  - name: saltgate.first_byte
    filter:
      extension_filter:
        name: envoy.access_loggers.extension_filters.cel
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
          expression: "'usage' in metadata.filter_metadata && 'scope' in metadata.filter_metadata.saltgate && (!has(response.code) || response.code in [0, 200])"
    typed_config:
      "@type": type.googleapis.com/envoy.extensions.access_loggers.stats.v3.Config
      stats_scope: {prefix: saltgate, max_histograms: 5000}  # each is 22 series
      histograms:
        - stat:
            name: first_byte_milliseconds
            tags:
              - {name: tenant, value_format: "%DYNAMIC_METADATA(usage:tenant)%"}
              - name: stream
                value_format: "%CEL('content-type' in response.headers && response.headers['content-type'].startsWith('text/event-stream') ? 'true' : 'false')%"
          unit: Milliseconds
          value_format: '%COALESCE({"operators": [{"command": "COMMON_DURATION", "param": "DS_RX_BEG:US_RX_BODY_BEG:ms"}, "DURATION"]})%'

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
