# Lets the gateway's pods reach vLLM, and nothing else. Policies add up: what another one allows to these pods stays open.
# Add a policy for traffic between vLLM pods if you need one. Whoever may scrape port 8000 can also send prompts.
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
            matchLabels: {kubernetes.io/metadata.name: istio-ingress}
          podSelector:
            matchLabels:
              istio: ingress  # EDIT: your gateway
      ports: [{port: 8000}]
