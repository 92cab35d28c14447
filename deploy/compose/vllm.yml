# vLLM's own image with saltgate's plugin, in place of the stand-in engine. It needs an NVIDIA GPU and Compose 2.24.4 or later.
#
#   MODEL=Qwen/Qwen3-0.6B docker compose -f docker-compose.yml -f deploy/compose/vllm.yml up
#
# MEDIA_DOMAINS lists the hosts, separated by spaces, from which vLLM may fetch media. The default allows none.
# docs/vllm.md gives the reason for each flag and variable.

services:
  # The engine's network has no way out, so the model is fetched beforehand.
  download:
    image: ${VLLM_IMAGE:-vllm/vllm-openai:v0.32.0}
    entrypoint: [hf, download, "${MODEL:-Qwen/Qwen3-0.6B}"]
    environment: [HF_TOKEN]
    networks: [download]
    volumes: ["models:/root/.cache/huggingface"]

  # vLLM's key is VLLM_API_KEY if you set that, or else a random one that is made once.
  key:
    image: ${PYTHON_IMAGE:-python:3.11-slim}
    entrypoint: [sh, -ec]
    command:
      - |
        test -z "$$VLLM_API_KEY" || python3 -c 'import os; print(os.environ["VLLM_API_KEY"].strip())' >/key/value
        test -s /key/value || python3 -c 'import secrets; print(secrets.token_hex(32))' >/key/value
        chown 10001:0 /key/value && chmod 440 /key/value
    environment:
      VLLM_API_KEY: ${VLLM_API_KEY:-}
    network_mode: none
    volumes: ["key:/key"]

  envoy:
    entrypoint: [sh, -ec, "VLLM_API_KEY=$$(cat /key/value) exec bash /etc/envoy/run-envoy.sh"]
    volumes: ["key:/key:ro"]
    depends_on: &after_the_key
      key: {condition: service_completed_successfully}

  sidecar:
    entrypoint: [sh, -ec, "saltgate init --tls-dir /etc/saltgate/tls; VLLM_API_KEY=$$(cat /key/value) exec saltgate serve"]
    volumes: ["key:/key:ro"]
    depends_on: *after_the_key

  vllm:
    image: saltgate-vllm:local
    build: !override
      context: vllm-plugin
      args:
        VLLM_IMAGE: ${VLLM_IMAGE:-vllm/vllm-openai:v0.32.0}
    user: !reset null
    read_only: false
    entrypoint: [sh, -ec, 'VLLM_API_KEY=$$(cat /key/value) exec vllm serve "$$@"', vllm]
    # If you add suffix decoding, put "suffix_decoding_max_cached_requests": 0 into --speculative-config.
    command: >-
      "${MODEL:-Qwen/Qwen3-0.6B}" --port 8000
      --middleware saltgate_vllm.Guard
      --enable-prefix-caching
      --enable-prompt-tokens-details
      --allowed-media-domains ${MEDIA_DOMAINS:-none.invalid}
    environment:
      HF_HUB_OFFLINE: "1"
      SALTGATE_PUBLIC_PROMPTS: /etc/saltgate/public.yaml
      VLLM_MEDIA_CACHE: ""
      VLLM_MEDIA_URL_ALLOW_REDIRECTS: "0"
    shm_size: 8g
    volumes: !override
      - models:/root/.cache/huggingface
      - key:/key:ro
      - ${PUBLIC_PROMPTS:-./deploy/compose/public.yaml}:/etc/saltgate/public.yaml:ro
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
    depends_on:
      <<: *after_the_key
      download: {condition: service_completed_successfully}

networks:
  download: {}

volumes:
  key: {}
  models: {}
