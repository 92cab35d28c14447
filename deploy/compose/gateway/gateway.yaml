# The gateway under deploy/compose/described.yml. docs/gateway.md lists the fields.
listen: 0.0.0.0:8443  # the port that docker-compose.yml publishes
upstreams: [http://vllm:8000]
settings: {deployment: prod, scope: tenant, open: models}
