# Runs a gateway.yaml in place of envoy/envoy.yaml. It also goes together with vllm.yml.
#
#   GATEWAY=./my-gateway docker compose -f docker-compose.yml -f deploy/compose/described.yml up

x-folder: &folder ${GATEWAY:-./deploy/compose/gateway}:/etc/saltgate/gateway:ro

services:
  render:  # writes Envoy's config into the volume that Envoy shares with the sidecar, and ends
    image: ${SALTGATE_IMAGE:-saltgate:local}
    pull_policy: never  # the sidecar's service builds it
    command: [render, /etc/saltgate/gateway/gateway.yaml, --output, /run/saltgate/envoy]
    healthcheck: {disable: true}
    read_only: true
    cap_drop: [ALL]
    network_mode: none
    volumes: [*folder, "socket:/run/saltgate"]

  envoy:
    environment:
      ENVOY_CONFIG: /run/saltgate/envoy/envoy.yaml
    volumes: [*folder]
    depends_on:
      render: {condition: service_completed_successfully}

  sidecar:
    environment:
      SALTGATE_CONFIG: /etc/saltgate/gateway/gateway.yaml
      SALTGATE_UPSTREAM: ""  # the file names them
    volumes: [*folder]
