# Stored Responses are open on a fleet. See "Stored Responses" in docs/caches.md.
# A stored response is in one replica's memory, so the cluster vllm-pinned never passes a request on to another.
# List the same replicas in vllm and in vllm-pinned.

- replace: "- {key: saltgate-open"
  text: |
    - {key: saltgate-open, value: "models,stored_responses"}
- before: "processing_mode:"
  text: |
    route_cache_action: CLEAR  # match the routes again once the marker is set
- before: "- match: {prefix: /}"
  copy: "- match: {prefix: /}"
  substitute:
    "cluster: vllm": "cluster: vllm-pinned"
    "{prefix: /}  # saltgate decides which endpoints are open": |-
      # a request that stores a response, or names one
          prefix: /
          dynamic_metadata: [{filter: saltgate, path: [{key: pinned}], value: {bool_match: true}}]
  changes:
    - remove: "retry_policy:"
- after: "clusters: > - name: vllm"
  copy: "clusters: > - name: vllm"
  substitute: {"name: vllm": "name: vllm-pinned"}
  changes:
    - replace: "consistent_hashing_lb_config:"
      text: |
        consistent_hashing_lb_config: {}  # no hash_balance_factor: a busy replica keeps its requests
