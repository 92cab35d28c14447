# The tenant and the user come from claims of a JWT, and each user has a cache of their own.
# Both claims must be strings: a missing, empty or numeric one is no identity.

- replace: "# Filters that authenticate"
  text: |
    - name: envoy.filters.http.jwt_authn
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.filters.http.jwt_authn.v3.JwtAuthentication
        providers:
          idp:
            issuer: https://idp.example.com  # EDIT
            audiences: [llm]
            local_jwks: {filename: /etc/saltgate/jwks.json}  # or remote_jwks
            from_headers: [{name: authorization, value_prefix: "Bearer "}]  # not from the query string, which vLLM logs
            payload_in_metadata: jwt  # not claim_to_headers: a client can forge a header
        rules: [{match: {prefix: /}, requires: {provider_name: idp}}]
- replace: "- {key: saltgate-tenant"
  text: |
    - {key: saltgate-tenant, value: "metadata:envoy.filters.http.jwt_authn jwt org"}  # namespace, then keys
    - {key: saltgate-user, value: "metadata:envoy.filters.http.jwt_authn jwt sub"}
- replace: "- {key: saltgate-scope"
  text: |
    - {key: saltgate-scope, value: user}
- before: "receiving_namespaces:"
  text: |
    forwarding_namespaces:
      untyped: [envoy.filters.http.jwt_authn]  # or the claims never reach saltgate
