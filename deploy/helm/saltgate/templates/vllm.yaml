{{- /* How Envoy finds the operator's vLLM pods, and what keeps everyone else away from them. */}}
{{- range $pool := include "saltgate.pools" . | fromJsonArray }}
{{- $port := dict "name" (empty $pool.tls | ternary "http" "https") "port" $pool.port | toJson }}
---
apiVersion: v1
kind: Service
metadata: {{ include "saltgate.metadata" (list $ $pool.suffix dict) }}
spec:
  clusterIP: None  # DNS then lists each ready pod, so Envoy can keep a conversation on one
  selector: {{ toJson $pool.matchLabels }}
  ports: [{{ $port }}]
{{- if and (include "saltgate.storesResponses" $) (not $pool.name) }}
---
apiVersion: v1
kind: Service
metadata: {{ include "saltgate.metadata" (list $ (print $pool.suffix "-pinned") dict) }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # a pod that fails a probe still has its stored responses
  selector: {{ toJson $pool.matchLabels }}
  ports: [{{ $port }}]
{{- end }}
{{- if $.Values.networkPolicy.enabled }}
---
# Policies add up, so another one that selects these pods can open them again.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{ include "saltgate.metadata" (list $ $pool.suffix dict) }}
spec:
  podSelector: {matchLabels: {{ toJson $pool.matchLabels }}}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: {{ $pool.port }}}]
      from:
        - podSelector: {matchLabels: {{ include "saltgate.selector" $ | fromYaml | toJson }}}
        # vLLM serves its metrics and its models on one port. So this admits Prometheus alone, and not its whole
        # namespace, where Grafana or a prober would pass requests on for their users.
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: {{ quote $.Values.networkPolicy.monitoringNamespace }}}}
          {{- with $.Values.networkPolicy.monitoringLabels }}
          podSelector: {matchLabels: {{ toJson . }}}
          {{- else }}
          podSelector: {matchExpressions: [{key: app.kubernetes.io/name, operator: In, values: [prometheus, prometheus-agent]}]}
          {{- end }}
        {{- if and $.Values.picker.host (not $pool.name) }}
        - podSelector: {matchLabels: {{ toJson $.Values.picker.matchLabels }}}
        {{- end }}
{{- end }}
{{- end }}
