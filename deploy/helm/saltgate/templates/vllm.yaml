{{- /* How Envoy finds the operator's vLLM pods, and what keeps everyone else away from them. */}}
{{- $gateway := include "saltgate.gatewayPods" . | fromYaml }}
{{- $isStandalone := eq .Values.mode "standalone" }}
{{- range $pool := (include "saltgate.pools" . | fromYaml).all }}
---
apiVersion: v1
kind: Service
metadata: {{ include "saltgate.metadata" (list $ (print "-" $pool.cluster) dict) }}
spec:
  {{- if $isStandalone }}
  clusterIP: None  # DNS then lists each ready pod, so Envoy can keep a conversation on one
  {{- end }}
  selector: {{ toJson $pool.matchLabels }}
  ports: [{name: http, port: {{ $pool.port }}}]
{{- if $.Values.networkPolicy.enabled }}
---
# Policies add up, so another one that selects these pods can open them again.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{ include "saltgate.metadata" (list $ (print "-" $pool.cluster) dict) }}
spec:
  podSelector: {matchLabels: {{ toJson $pool.matchLabels }}}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: {{ $pool.port }}}]
      from:
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: {{ quote $gateway.namespace }}}}
          podSelector: {matchLabels: {{ toJson $gateway.labels }}}
        {{- if $.Values.picker.host }}
        - podSelector: {matchLabels: {{ toJson $.Values.picker.matchLabels }}}
        {{- end }}
{{- end }}
{{- end }}
{{- if contains "stored_responses" (.Values.settings.open | default "") }}
---
apiVersion: v1
kind: Service
metadata: {{ include "saltgate.metadata" (list . "-vllm-pinned" dict) }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # a pod that fails a probe still has its stored responses
  selector: {{ toJson .Values.vllm.matchLabels }}
  ports: [{name: http, port: {{ .Values.vllm.port }}}]
{{- end }}
