# Your own authorization service names the tenant and the user, in the headers x-tenant and x-user of its 200.
# It must send each once: of a repeated header Envoy keeps the last. A gRPC service returns them as dynamic_metadata.

- replace: "# Filters that authenticate"
  text: |
    - name: envoy.filters.http.ext_authz
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.filters.http.ext_authz.v3.ExtAuthz
        http_service:
          server_uri: {uri: "http://authz:9000", cluster: authz, timeout: 1s}
          authorization_response:
            # As metadata, not as headers: where the reply leaves a header out, the client's own would stand.
            dynamic_metadata_from_headers: {patterns: [{exact: x-tenant}, {exact: x-user}]}
- replace: "- {key: saltgate-tenant"
  text: |
    - {key: saltgate-tenant, value: "metadata:envoy.filters.http.ext_authz x-tenant"}
    - {key: saltgate-user, value: "metadata:envoy.filters.http.ext_authz x-user"}
- before: "receiving_namespaces:"
  text: |
    forwarding_namespaces:
      untyped: [envoy.filters.http.ext_authz]  # or the ids never reach saltgate
- after: "clusters: > - name: vllm"
  text: |
    - name: authz
      type: STRICT_DNS
      load_assignment:
        cluster_name: authz
        endpoints:
          - lb_endpoints:  # EDIT: your service
              - endpoint: {address: {socket_address: {address: authz, port_value: 9000}}}
