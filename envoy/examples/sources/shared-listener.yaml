# A listener that also serves other applications, with vLLM under /llm. saltgate and its gate are off, and only the
# vLLM route turns them on. The gate on the vLLM cluster refuses any route that forgets to.
# The others keep their paths as typed, their own /healthz, their redirects and Envoy's plain errors. `saltgate check`
# warns that paths aren't normalized. Here that is meant: saltgate refuses each path that it doesn't know letter for letter.
# TLS, the HTTP versions, the request id, the buffer limits and the connection's timeouts hold for the whole listener.

- remove: "normalize_path:"
- remove: "merge_slashes:"
- remove: "path_with_escaped_slashes_action:"
# These two would slow the other applications' errors.
- remove: "- name: saltgate.slow_refusal"
- remove: "- name: saltgate.whole_refusal"
- replace: "- name: envoy.filters.http.health_check"
  copy: "- name: envoy.filters.http.health_check"
  substitute: {/healthz: /llm/healthz}
- replace: "- name: saltgate.readiness"
  copy: "- name: saltgate.readiness"
  substitute: {/readyz: /llm/readyz}
- before: "- name: envoy.filters.http.ext_proc > typed_config:"
  text: |
    disabled: true  # until a route configures it
- replace: "- match: {prefix: /}"
  copy: "- match: {prefix: /}"
  substitute: {"{prefix: /}": "{prefix: /llm/}"}
  changes:
    - after: "cluster:"
      text: |
        prefix_rewrite: /
    - after: "route:"
      text: |
        typed_per_filter_config:
          envoy.filters.http.ext_proc:
            "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExtProcPerRoute
            overrides:
              grpc_initial_metadata: [{key: saltgate-path-prefix, value: /llm}]
          saltgate.gate:
            "@type": type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBACPerRoute
            rbac:
              rules:
# The gate's rules and the changes to a reply's headers move to that route.
- replace: "routes: > rules:"
  copy: "- name: saltgate.gate > rules:"
- replace: "- name: saltgate.gate > rules:"
  text: |
    # Without rules it lets all pass. The vLLM route supplies them.
- remove: "response_headers_to_add:"
- remove: "response_headers_to_remove:"
- {after: "routes: > route:", copy: "response_headers_to_add:", from: envoy/envoy.yaml}
- {after: "routes: > route:", copy: "response_headers_to_remove:", from: envoy/envoy.yaml}
- after: "- match: {prefix: /llm/}"
  text: |
    - match: {prefix: /}  # the other applications' routes stay as they are
      route: {cluster: website}
- after: "- filter:  # saltgate's refusals"
  text: |
    - filter:  # the other applications get Envoy's usual errors
        extension_filter:
          name: envoy.access_loggers.extension_filters.cel
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
            # The router takes /llm off the path of a request that has the marker.
            expression: "!(has(request.path) && request.path.startsWith('/llm/')) && !('saltgate' in metadata.filter_metadata)"
      body_format_override: {content_type: text/plain, text_format_source: {inline_string: "%LOCAL_REPLY_BODY%"}}
- after: "clusters: > - name: vllm"
  text: |
    - name: website
      type: STRICT_DNS
      load_assignment:
        cluster_name: website
        endpoints:
          - lb_endpoints:  # EDIT
              - endpoint: {address: {socket_address: {address: website, port_value: 8080}}}
