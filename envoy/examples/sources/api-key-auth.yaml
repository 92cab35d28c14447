# Envoy's api_key_auth filter checks the key and names the tenant in a header. No tenants file is needed.
# It has no keys, and so admits nobody, until you add yours.

- before: "route_config:"
  text: |
    # A client's own x-tenant must go before any filter runs. A route's request_headers_to_remove is too late.
    early_header_mutation_extensions:
      - name: strip-identity
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.http.early_header_mutation.header_mutation.v3.HeaderMutation
          mutations: [{remove: x-tenant}]
- replace: "# Filters that authenticate"
  text: |
    - name: envoy.filters.http.api_key_auth
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.filters.http.api_key_auth.v3.ApiKeyAuth
        # EDIT: one {key: KEY, client: TENANT} for each key. `openssl rand -hex 32` makes a key.
        # Envoy's admin port shows whatever stands here.
        credentials: []
        key_sources: [{header: authorization}, {header: x-api-key}]
        forwarding: {header: x-tenant, hide_credentials: true}
- replace: "- {key: saltgate-tenant"
  text: |
    - {key: saltgate-tenant, value: "header:x-tenant"}
