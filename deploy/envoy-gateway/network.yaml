# Closes all ports of the vLLM pods to everything but the gateway's pods. Add a policy for Prometheus if you need one.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: vllm-only-from-the-gateway, namespace: llm}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: vllm}  # EDIT: your vLLM pods
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: envoy-gateway-system}
          podSelector:
            matchLabels:
              gateway.envoyproxy.io/owning-gateway-namespace: llm
              gateway.envoyproxy.io/owning-gateway-name: gateway  # EDIT: your Gateway
      ports: [{port: 8000}]
