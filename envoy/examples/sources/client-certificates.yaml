# The tenant is the URI in a verified client certificate, such as spiffe://example.com/acme.
# Envoy passes on only the first URI of a certificate. A probe of /healthz or /readyz needs a certificate too.

- before: "common_tls_context:"
  text: |
    require_client_certificate: true  # a client without one gets no connection
- before: "alpn_protocols:"
  text: |
    # EDIT: the CA of your clients. Never add ACCEPT_UNTRUSTED: anyone could then sign any name.
    validation_context: {trusted_ca: {filename: /etc/saltgate/tls/clients-ca.crt}}
- replace: "- {key: saltgate-tenant"
  text: |
    - {key: saltgate-tenant, value: "attribute:connection.uri_san_peer_certificate"}
- before: "processing_mode:"
  text: |
    request_attributes: [connection.uri_san_peer_certificate]  # or the name never reaches saltgate
