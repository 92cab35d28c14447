# vLLM's own image in place of the stand-in engine. It needs an NVIDIA GPU and Compose 2.24.4 or later.
#
#   MODEL=Qwen/Qwen3-0.6B docker compose -f docker-compose.yml -f deploy/compose/vllm.yml up
#
# MEDIA_DOMAINS lists the hosts, separated by spaces, from which vLLM may fetch media. The default allows none.
# docs/caches.md gives the reason for each flag and variable.

services:
  # The engine's network has no way out, so the model is fetched beforehand.
  download:
    image: ${VLLM_IMAGE:-vllm/vllm-openai:v0.32.0}
    entrypoint: [hf, download, "${MODEL:-Qwen/Qwen3-0.6B}"]
    environment: [HF_TOKEN]
    networks: [download]
    volumes: ["models:/root/.cache/huggingface"]

  vllm:
    image: ${VLLM_IMAGE:-vllm/vllm-openai:v0.32.0}
    build: !reset null
    pull_policy: missing
    user: !reset null
    read_only: false
    entrypoint: [vllm, serve]
    # If you add suffix decoding, put "suffix_decoding_max_cached_requests": 0 into --speculative-config.
    command: >-
      "${MODEL:-Qwen/Qwen3-0.6B}" --port 8000
      --enable-prefix-caching
      --enable-prompt-tokens-details
      --structured-outputs-config.backend guidance
      --allowed-media-domains ${MEDIA_DOMAINS:-none.invalid}
    environment:
      HF_HUB_OFFLINE: "1"
      VLLM_API_KEY: ${VLLM_API_KEY:-}
      VLLM_ENFORCE_STRICT_TOOL_CALLING: "0"
      VLLM_MEDIA_CACHE: ""
      VLLM_MEDIA_URL_ALLOW_REDIRECTS: "0"
    shm_size: 8g
    volumes: !override ["models:/root/.cache/huggingface"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
    depends_on:
      download: {condition: service_completed_successfully}

networks:
  download: {}

volumes:
  models: {}
