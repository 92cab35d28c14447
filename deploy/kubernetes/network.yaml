# Your vLLM pods need the label app.kubernetes.io/name: vllm. Envoy finds them through this Service, and the policy
# below lets only the gateway in. Policies add up, so another one that selects these pods can open them again.
apiVersion: v1
kind: Service
metadata:
  name: vllm
spec:
  clusterIP: None  # DNS then lists each ready pod, so Envoy can keep a conversation on one
  selector: {app.kubernetes.io/name: vllm}
  ports: [{name: http, port: 8000}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vllm-only-from-saltgate
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: vllm}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: saltgate}
      ports: [{port: 8000}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: saltgate
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: saltgate}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8443}]
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}  # EDIT: where Prometheus runs
      ports: [{port: 9464}]
