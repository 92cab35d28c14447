# vLLM's image with the plugin in it: docker build --build-arg VLLM_IMAGE=... vllm-plugin
ARG VLLM_IMAGE=vllm/vllm-openai:v0.32.0
FROM ${VLLM_IMAGE}
COPY . /src/saltgate-vllm
RUN python3 -m pip install --no-cache-dir /src/saltgate-vllm
