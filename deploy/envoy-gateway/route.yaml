# The route to vLLM, and all that applies to this route alone.
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {name: vllm, namespace: llm}
spec:
  parentRefs: [{name: gateway}]  # EDIT: your Gateway
  hostnames: [llm.example.com]  # EDIT
  rules:  # each rule gets a cluster of its own, and so needs its own patches in the EnvoyPatchPolicy below
    - matches: [{path: {type: PathPrefix, value: /}}]  # saltgate decides which endpoints are open
      backendRefs: [{name: vllm, port: 8000}]  # EDIT: vLLM's Service
      timeouts: {request: 0s}  # the default of 15 s cuts generations
      filters:
        - type: ResponseHeaderModifier
          responseHeaderModifier:
            remove: [location]  # a redirect would name the replica
            set:
              - {name: x-cache-scope, value: "%DYNAMIC_METADATA(saltgate:scope)%"}
              - name: x-cache-replica  # for audit tenants; an empty value is left out
                value: "%CEL(has(metadata.filter_metadata.saltgate) && has(metadata.filter_metadata.saltgate.audit) && response.code_details == 'via_upstream' ? upstream.address : '')%"
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: Backend
metadata: {name: saltgate, namespace: llm}
spec:
  endpoints: [{unix: {path: /run/saltgate/sidecar.sock}}]  # one for each of the sidecar's --workers
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyExtensionPolicy
metadata: {name: saltgate, namespace: llm}
spec:
  targetRefs: [{group: gateway.networking.k8s.io, kind: HTTPRoute, name: vllm}]
  extProc:
    - backendRefs: [{group: gateway.envoyproxy.io, kind: Backend, name: saltgate}]
      processingMode:
        request: {body: Buffered}  # saltgate refuses in any other mode
      metadata:
        writableNamespaces: [saltgate]  # lets the sidecar set the marker that the gates look for
      failOpen: false
      statusOnError: 503
      messageTimeout: 10s  # the default of 200 ms is too short for large bodies
      backendSettings:
        circuitBreaker: {maxConnections: 100000, maxPendingRequests: 100000, maxParallelRequests: 100000, maxParallelRetries: 100000}
        retry:  # bridges a restart of the sidecar
          numRetries: 30
          retryOn:
            triggers: [connect-failure, refused-stream, reset, unavailable, cancelled, internal]
          perRetry:
            backOff: {baseInterval: 25ms, maxInterval: 500ms}
---
# The gate. In several failure modes ext_proc passes the original body on, and then no marker is set.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: SecurityPolicy
metadata: {name: saltgate, namespace: llm}
spec:
  targetRefs: [{group: gateway.networking.k8s.io, kind: HTTPRoute, name: vllm}]
  authorization:
    defaultAction: Deny
    rules:  # any further rule that allows is a way round the gate
      - {name: admitted, action: Allow, cel: metadata.filter_metadata.saltgate.admitted == true}
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: BackendTrafficPolicy
metadata: {name: saltgate, namespace: llm}
spec:
  targetRefs: [{group: gateway.networking.k8s.io, kind: HTTPRoute, name: vllm}]
  loadBalancer:  # saltgate names the conversation, and all its turns go to one replica
    type: ConsistentHash
    consistentHash: {type: Headers, headers: [{name: x-saltgate-affinity}]}
  timeout:
    http: {streamIdleTimeout: 1h}  # a reply that isn't streamed is silent until it is complete
  retry:  # only where no replica can have seen the request
    numRetries: 4
    retryOn: {triggers: [connect-failure]}
  circuitBreaker: {maxConnections: 100000, maxPendingRequests: 100000, maxParallelRequests: 100000, maxParallelRetries: 100000}
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyPatchPolicy
metadata: {name: saltgate, namespace: llm}
spec:
  targetRef: {group: gateway.networking.k8s.io, kind: Gateway, name: gateway}  # EDIT: your Gateway
  type: JSONPatch
  jsonPatches:
    # The second gate. It still refuses if one of the policies above is deleted, or loses to another.
    # Another HTTPRoute to vLLM's Service gets another cluster, with no gate.
    - type: type.googleapis.com/envoy.config.cluster.v3.Cluster
      name: httproute/llm/vllm/rule/0  # the HTTPRoute's namespace and name, and the rule's position
      operation:
        op: add
        path: /typed_extension_protocol_options
        value:
          envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
            "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
            explicit_http_config: {http_protocol_options: {}}
            common_http_protocol_options: {idle_timeout: 4s}  # vLLM closes an idle connection after 5 s
            http_filters:
              - name: saltgate.cluster_gate
                typed_config:
                  "@type": type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua
                  default_source_code:
                    inline_string: |
                      function envoy_on_request(handle)
                        local marker = handle:streamInfo():dynamicMetadata():get("saltgate")
                        if marker == nil or marker.admitted ~= true then
                          handle:respond({[":status"] = "403"}, "")
                        end
                      end
              - name: envoy.filters.http.upstream_codec
                typed_config:
                  "@type": type.googleapis.com/envoy.extensions.filters.http.upstream_codec.v3.UpstreamCodec
    # A replica with twice the mean load passes requests on.
    - type: type.googleapis.com/envoy.config.cluster.v3.Cluster
      name: httproute/llm/vllm/rule/0
      operation:
        op: add
        path: /load_balancing_policy/policies/0/typed_extension_config/typed_config/consistent_hashing_lb_config
        value: {hash_balance_factor: 300}
