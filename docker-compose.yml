# Envoy, the saltgate sidecar and the stand-in engine. docs/deployment.md has the first steps.
#
#   docker compose up                                                   the stand-in engine
#   docker compose up --scale vllm=3                                    three replicas, which Envoy finds by DNS
#   docker compose -f docker-compose.yml -f deploy/compose/vllm.yml up  vLLM

x-confined: &confined
  user: "10001:10001"  # one user, so that Envoy can open the sidecar's socket
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

services:
  envoy:
    <<: *confined
    image: ${ENVOY_IMAGE:-envoyproxy/envoy:v1.40.2}
    entrypoint: [bash, /etc/envoy/run-envoy.sh]
    stop_grace_period: 60s  # for the generations in progress
    ports: ["${HTTPS_PORT:-8443}:8443"]
    environment:
      VLLM_API_KEY: ${VLLM_API_KEY:-}  # for its checks of the replicas
    networks: [clients, engine]
    volumes:
      - ./envoy/envoy.yaml:/etc/envoy/envoy.yaml:ro
      - ./envoy/certificate.yaml:/etc/envoy/certificate.yaml:ro
      - ./envoy/run-envoy.sh:/etc/envoy/run-envoy.sh:ro
      - tls:/etc/saltgate/tls:ro
      - socket:/run/saltgate:ro
    depends_on:
      sidecar: {condition: service_healthy}
      vllm: {condition: service_started}

  sidecar:
    <<: *confined
    image: ${SALTGATE_IMAGE:-saltgate:local}
    pull_policy: build
    build:
      context: .
      args:
        PYTHON_IMAGE: ${PYTHON_IMAGE:-python:3.11-slim}
    init: true
    entrypoint: [sh, -c, "saltgate init --tls-dir /etc/saltgate/tls && exec saltgate serve"]
    stop_grace_period: 30s
    environment:
      SALTGATE_STATE: /var/lib/saltgate
      SALTGATE_TENANTS: /var/lib/saltgate/tenants.yaml
      SALTGATE_SECRET_FILE: /var/lib/saltgate/secret
      SALTGATE_NAME: ${TLS_NAMES:-envoy}  # the certificate's names besides localhost, with spaces between
      SALTGATE_UPSTREAM: http://vllm:8000
      VLLM_API_KEY: ${VLLM_API_KEY:-}
    networks: [metrics, engine]
    tmpfs: [/tmp]
    volumes:
      - state:/var/lib/saltgate
      - tls:/etc/saltgate/tls
      - socket:/run/saltgate

  vllm:  # the stand-in engine, under the name that envoy.yaml routes to
    <<: *confined
    image: ${STAND_IN_IMAGE:-saltgate-stand-in:local}
    pull_policy: build
    build:
      context: .
      args:
        PYTHON_IMAGE: ${PYTHON_IMAGE:-python:3.11-slim}
        EXTRAS: "[standin]"
    command: [stand-in, --listen, "0.0.0.0:8000", --external-cache, /var/cache/stand-in, --require-cache-salt]
    healthcheck: {disable: true}  # the image's is the sidecar's; Envoy checks the engine
    networks: [engine]
    volumes: ["external-cache:/var/cache/stand-in"]

networks:
  clients: {}
  engine: {internal: true}
  metrics: {internal: true}  # attach Prometheus here, and scrape sidecar:9464

volumes:
  state: {}  # the secret, the tenants file and the CA: `down --volumes` loses them
  tls: {}
  socket: {}
  external-cache: {}
