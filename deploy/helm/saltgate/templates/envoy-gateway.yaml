{{- if eq .Values.mode "envoy-gateway" }}
{{- $parts := dict "root" . }}
{{- $_ := include "saltgate.parts" $parts }}
{{- $name := include "saltgate.name" . }}
{{- $metadata := include "saltgate.metadata" (list . "" dict) }}
{{- $kept := include "saltgate.metadata" (list . "" (include "saltgate.kept" . | fromYaml)) }}
{{- $toGateway := dict "group" "gateway.networking.k8s.io" "kind" "Gateway" "name" .Values.gateway.name | toJson }}
{{- $toRoute := dict "group" "gateway.networking.k8s.io" "kind" "HTTPRoute" "name" $name | toJson }}
{{- $breaker := "{maxConnections: 100000, maxPendingRequests: 100000, maxParallelRequests: 100000, maxParallelRetries: 100000}" }}
{{- $retries := (first $parts.host.routes).route.retry_policy }}
{{- /* An EnvoyExtensionPolicy has no place for settings, so they are the sidecar's flags. */}}
{{- $flags := list }}
{{- range $setting, $value := $parts.settings }}{{ $flags = append $flags (printf "--%s=%s" $setting $value) }}{{ end }}
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyProxy
metadata: {{ $kept }}
spec:
  mergeType: StrategicMerge  # or it would replace the GatewayClass's, and an internal Service could turn public
  shutdown: {drainTimeout: {{ .Values.drainSeconds }}s}  # the default of 60 s cuts generations
  provider:
    type: Kubernetes
    kubernetes:
      envoyDeployment:
        initContainers:
          - {{ include "saltgate.container" (list . 65532 $flags) | indent 12 | trim }}
        container:
          volumeMounts: [{name: saltgate-socket, mountPath: /run/saltgate, readOnly: true}]
        pod:
          volumes:
            {{- include "saltgate.volumes" . | nindent 12 }}
---
# Room for the largest body. Only a Gateway's oldest policy of this kind applies.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: ClientTrafficPolicy
metadata: {{ $metadata }}
spec:
  targetRefs: [{{ $toGateway }}]
  connection: {bufferLimit: {{ div $parts.listener.per_connection_buffer_limit_bytes 1048576 }}Mi}
  http2:
    initialStreamWindowSize: {{ div $parts.manager.http2_protocol_options.initial_stream_window_size 1048576 }}Mi
    initialConnectionWindowSize: {{ div $parts.manager.http2_protocol_options.initial_connection_window_size 1048576 }}Mi
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {{ include "saltgate.metadata" (list . "" (dict "annotations" (dict "argocd.argoproj.io/sync-wave" "1"))) }}
spec:
  parentRefs: [{name: {{ quote .Values.gateway.name }}}]
  hostnames: [{{ quote .Values.gateway.hostname }}]
  rules:
    - matches: [{path: {type: PathPrefix, value: /}}]
      backendRefs: [{name: {{ $name }}-vllm, port: {{ .Values.vllm.port }}}]
      timeouts: {request: 0s}
      filters:
        - type: ResponseHeaderModifier
          responseHeaderModifier:
            remove: {{ toJson $parts.host.response_headers_to_remove }}
            set:
              {{- range $parts.host.response_headers_to_add }}
              - {name: {{ .header.key }}, value: {{ quote .header.value }}}
              {{- end }}
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: Backend
metadata: {{ $metadata }}
spec:
  endpoints:
    {{- range (include "saltgate.sockets" . | fromYaml).all }}
    - unix: {path: {{ . }}}
    {{- end }}
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyExtensionPolicy
metadata: {{ $metadata }}
spec:
  targetRefs: [{{ $toRoute }}]
  extProc:
    - backendRefs: [{group: gateway.envoyproxy.io, kind: Backend, name: {{ $name }}}]
      processingMode: {request: {body: Buffered}}
      metadata: {writableNamespaces: [saltgate]}
      failOpen: false
      statusOnError: 503
      messageTimeout: {{ $parts.processor.max_message_timeout }}  # the sidecar can't ask this plane's Envoy for more time
      backendSettings:
        circuitBreaker: {{ $breaker }}
        retry:
          numRetries: {{ $parts.processor.grpc_service.retry_policy.num_retries }}
          retryOn: {triggers: {{ splitList "," $parts.processor.grpc_service.retry_policy.retry_on | toJson }}}
          perRetry: {backOff: {baseInterval: 25ms, maxInterval: 500ms}}
---
# The first gate. It replaces the Gateway's own policy on this route, so it has the allow-list too.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: SecurityPolicy
metadata: {{ $kept }}
spec:
  targetRefs: [{{ $toRoute }}]
  {{- with .Values.gateway.securityPolicy }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  authorization:
    defaultAction: Deny
    rules:  # any further rule that allows would be a way around the gate
      - name: admitted
        action: Allow
        principal: {clientCIDRs: {{ toJson .Values.gateway.allowedCIDRs }}}
        cel: metadata.filter_metadata.saltgate.admitted == true
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: BackendTrafficPolicy
metadata: {{ $metadata }}
spec:
  mergeType: StrategicMerge  # so that the Gateway's rate limits still hold on this route
  targetRefs: [{{ $toRoute }}]
  loadBalancer:
    type: ConsistentHash
    consistentHash: {type: Headers, headers: [{name: x-saltgate-affinity}]}
  timeout: {http: {streamIdleTimeout: {{ $parts.manager.stream_idle_timeout }}}}
  retry: {numRetries: {{ $retries.num_retries }}, retryOn: {triggers: [{{ $retries.retry_on }}]}}
  circuitBreaker: {{ $breaker }}
---
# The second gate. It still refuses if a policy above loses to another. Another route to vLLM gets a cluster without it.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyPatchPolicy
metadata: {{ $kept }}
spec:
  targetRef: {{ $toGateway }}
  type: JSONPatch
  jsonPatches:
    {{- $balancer := "/load_balancing_policy/policies/0/typed_extension_config/typed_config/consistent_hashing_lb_config" }}
    {{- range $path, $value := dict "/typed_extension_protocol_options" $parts.engine.typed_extension_protocol_options $balancer $parts.engine.common_lb_config.consistent_hashing_lb_config }}
    - type: type.googleapis.com/envoy.config.cluster.v3.Cluster
      name: httproute/{{ $.Release.Namespace }}/{{ $name }}/rule/0
      operation:
        op: add
        path: {{ $path }}
        value: {{- toYaml $value | nindent 10 }}
    {{- end }}
{{- end }}
