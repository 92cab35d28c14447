apiVersion: networking.istio.io/v1
kind: VirtualService
metadata: {name: vllm, namespace: llm}
spec:
  hosts: [llm.example.com]  # EDIT
  gateways: [istio-ingress/gateway]  # EDIT: your Gateway
  http:
    - name: saltgate-vllm  # filter.yaml turns saltgate on for the routes of this name
      route:
        - destination: {host: vllm.llm.svc.cluster.local, port: {number: 8000}}  # EDIT: vLLM's Service, in both files
      retries: {attempts: 4, retryOn: connect-failure}  # only where no replica can have seen the request
---
apiVersion: networking.istio.io/v1
kind: DestinationRule
metadata: {name: vllm, namespace: llm}
spec:
  host: vllm.llm.svc.cluster.local
  trafficPolicy:
    loadBalancer:  # saltgate names the conversation, and all its turns go to one replica
      consistentHash: {httpHeaderName: x-saltgate-affinity, maglev: {}}
