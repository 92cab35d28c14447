# Two models on two clusters, chosen by the body's `model` as saltgate read it, which is as vLLM reads it.
# Envoy matches the routes twice: before saltgate, for saltgate's settings, and after it, for the cluster.
# So a route that matches on the marker can't have settings of its own. Both clusters have the gate.
# Give `saltgate serve` an --upstream for each cluster, so that it can list the models of both.
# /healthz looks at the cluster vllm alone, so that the large model's outage doesn't take the small one out of service.

- before: "processing_mode:"
  text: |
    route_cache_action: CLEAR  # match the routes again once the marker is set
- before: "- match: {prefix: /}"
  copy: "- match: {prefix: /}"
  substitute:
    "cluster: vllm": "cluster: vllm-large"
    "{prefix: /}  # saltgate decides which endpoints are open": |-
      # EDIT: the model. Any other, and every request before the marker is set, takes the next route.
          prefix: /
          dynamic_metadata: [{filter: saltgate, path: [{key: model}], value: {string_match: {exact: large}}}]
- after: "clusters: > - name: vllm"
  copy: "clusters: > - name: vllm"
  substitute: {"name: vllm": "name: vllm-large", "address: vllm": "address: vllm-large"}
