# Each user has a cache of their own, except under /public: an assistant with one long public prompt, which all
# callers share. All that is sent under /public is open to the timing leak, the callers' questions included.
# `saltgate check` warns that this route is wider than its listener. Here that is meant.

- replace: "- {key: saltgate-scope"
  text: |
    - {key: saltgate-scope, value: user}  # on the listener, so that a new route starts narrow
- before: "- match: {prefix: /}"
  copy: "- match: {prefix: /}"
  substitute: {"{prefix: /}": "{prefix: /public/}"}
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
              grpc_initial_metadata:
                - {key: saltgate-scope, value: none}  # a key is still needed, and a tenant's own scope still applies
                - {key: saltgate-path-prefix, value: /public}  # saltgate sees the path before the rewrite
