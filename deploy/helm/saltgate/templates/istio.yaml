{{- if eq .Values.mode "istio" }}
{{- $parts := dict "root" . }}
{{- $_ := include "saltgate.parts" $parts }}
{{- $gateway := include "saltgate.gatewayPods" . | fromYaml }}
{{- $service := printf "%s-vllm.%s.svc.cluster.local" (include "saltgate.name" .) .Release.Namespace }}
{{- $route := printf "%s.%s" (include "saltgate.name" .) .Release.Namespace }}
{{- $gate := (get $parts.filters "saltgate.gate").typed_config }}
{{- $retries := (first $parts.host.routes).route.retry_policy }}
---
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata: {{ include "saltgate.metadata" (list . "" (set (include "saltgate.kept" . | fromYaml) "namespace" $gateway.namespace)) }}
spec:
  workloadSelector: {labels: {{ toJson $gateway.labels }}}
  configPatches:
    - applyTo: CLUSTER
      match: {context: GATEWAY}
      patch:
        operation: ADD
        value: {{- toYaml $parts.sidecar | nindent 10 }}

    # Istio skips an insert in silence when its anchor is missing, and INSERT_FIRST needs none. So the filters are
    # inserted last first. None does anything until a route turns it on.
    {{- $processor := dict "name" "saltgate.ext_proc" "disabled" true "typed_config" $parts.processor }}
    {{- $limit := set (get $parts.filters "saltgate.rate_limit") "disabled" true }}
    {{- range list (dict "name" "saltgate.gate" "typed_config" (pick $gate "@type")) $processor $limit }}
    - applyTo: HTTP_FILTER
      match: {context: GATEWAY, listener: {filterChain: {filter: {name: envoy.filters.network.http_connection_manager}}}}
      patch:
        operation: INSERT_FIRST
        value: {{- toYaml . | nindent 10 }}
    {{- end }}

    # By the host as well as the name. Another application's route of that name would get vLLM's key and the salt.
    - applyTo: HTTP_ROUTE
      match:
        context: GATEWAY
        routeConfiguration:
          vhost:
            name: {{ printf "%s:%v" .Values.gateway.hostname .Values.gateway.port | quote }}
            route: {name: {{ $route }}}
      patch:
        operation: MERGE
        value:
          typed_per_filter_config:
            saltgate.rate_limit: {"@type": type.googleapis.com/envoy.config.route.v3.FilterConfig, config: {}}
            saltgate.ext_proc:
              "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExtProcPerRoute
              overrides: {}
            saltgate.gate:
              "@type": type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBACPerRoute
              rbac: {{ pick $gate "rules" | toJson }}
          route:
            retry_policy: {{ pick $retries "retriable_request_headers" | toJson }}
          {{- pick $parts.host "response_headers_to_remove" "response_headers_to_add" | toYaml | nindent 10 }}

    # The second gate. It stops what comes by another route, to any port or subset of the Service.
    - applyTo: CLUSTER
      match: {context: GATEWAY, cluster: {service: {{ $service }}}}
      patch:
        operation: MERGE
        value:
          common_lb_config: {{ pick $parts.engine.common_lb_config "consistent_hashing_lb_config" | toJson }}
          {{- pick $parts.engine "typed_extension_protocol_options" | toYaml | nindent 10 }}

    # Room for the largest body. These two apply to every application on the gateway.
    - applyTo: LISTENER
      match: {context: GATEWAY}
      patch:
        operation: MERGE
        value: {{ pick $parts.listener "per_connection_buffer_limit_bytes" | toJson }}
    - applyTo: NETWORK_FILTER
      match: {context: GATEWAY, listener: {filterChain: {filter: {name: envoy.filters.network.http_connection_manager}}}}
      patch:
        operation: MERGE
        value:
          typed_config:
            "@type": {{ get $parts.manager "@type" }}
            http2_protocol_options: {{ omit $parts.manager.http2_protocol_options "max_concurrent_streams" | toJson }}
---
apiVersion: networking.istio.io/v1
kind: VirtualService
metadata: {{ include "saltgate.metadata" (list . "" (dict "annotations" (dict "argocd.argoproj.io/sync-wave" "1"))) }}
spec:
  hosts: [{{ quote .Values.gateway.hostname }}]
  gateways: [{{ quote .Values.gateway.name }}]
  http:
    - name: {{ $route }}
      route: [{destination: {host: {{ $service }}, port: {number: {{ .Values.vllm.port }}}}}]
      retries: {attempts: {{ $retries.num_retries }}, retryOn: {{ $retries.retry_on }}}
---
apiVersion: networking.istio.io/v1
kind: DestinationRule
metadata: {{ include "saltgate.metadata" (list . "" dict) }}
spec:
  host: {{ $service }}
  trafficPolicy:
    loadBalancer:
      consistentHash: {httpHeaderName: x-saltgate-affinity, maglev: {}}
---
# Values for Istio's own `gateway` chart, which put the sidecar into the gateway's pods.
apiVersion: v1
kind: ConfigMap
metadata: {{ include "saltgate.metadata" (list . "-gateway-values" dict) }}
data:
  values.yaml: |
    podAnnotations:
      # Istio would send the sidecar's probes through the proxy's container, which waits for the first of them to pass.
      sidecar.istio.io/rewriteAppHTTPProbers: "false"
      proxy.istio.io/config: "terminationDrainDuration: {{ sub .Values.drainSeconds 10 }}s"  # the default of 5 s cuts generations
    terminationGracePeriodSeconds: {{ .Values.drainSeconds }}
    initContainers:
      - {{ include "saltgate.container" (list . 1337 list) | indent 8 | trim }}
    volumeMounts:
      - {name: saltgate-socket, mountPath: /run/saltgate, readOnly: true}
    volumes:
      {{- include "saltgate.volumes" . | nindent 6 }}
{{- end }}
