# The listener's certificate. envoy.yaml reads this file as /etc/envoy/certificate.yaml.
# Envoy loads the pair again whenever something is renamed into its folder, which is also how Kubernetes updates a Secret.
resources:
  - "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.Secret
    name: certificate
    tls_certificate:  # EDIT: your certificate and its key
      certificate_chain: {filename: /etc/saltgate/tls/tls.crt}
      private_key: {filename: /etc/saltgate/tls/tls.key}
