# A browser app on another origin calls the API. Each person should have a key of their own: the page can read it.

- replace: "# Filters that authenticate"
  text: |
    - name: envoy.filters.http.cors  # before saltgate, which would answer a preflight with 404
      typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.cors.v3.Cors}
- after: "domains:"
  text: |
    typed_per_filter_config:
      envoy.filters.http.cors:
        "@type": type.googleapis.com/envoy.extensions.filters.http.cors.v3.CorsPolicy
        allow_origin_string_match: [{exact: "https://app.example.com"}]  # EDIT
        allow_methods: GET, POST
        allow_headers: authorization, *  # the wildcard covers the SDKs' headers and x-cache-*, but not authorization
        expose_headers: x-cache-scope, retry-after
- replace: "- {key: saltgate-scope"
  text: |
    - {key: saltgate-scope, value: user}
