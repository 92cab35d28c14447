{{- if .Values.podMonitor.enabled }}
{{- /* The rules and the dashboard keep releases apart by this label. */}}
{{- $relabelings := list (dict "action" "replace" "targetLabel" "deployment" "replacement" (print .Release.Namespace "/" .Release.Name)) }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{ include "saltgate.metadata" (list . "" (pick .Values.podMonitor "labels")) }}
spec:
  namespaceSelector: {matchNames: [{{ quote .Release.Namespace }}]}
  selector: {matchLabels: {{ include "saltgate.selector" . | fromYaml | toJson }} }
  podMetricsEndpoints:
    - {port: saltgate, relabelings: {{ toJson $relabelings }} }
    {{- if .Values.usage.enabled }}
    - {port: usage, path: /stats/prometheus, relabelings: {{ toJson $relabelings }} }
    {{- end }}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{ include "saltgate.metadata" (list . "" (pick .Values.prometheusRule "labels")) }}
spec: {{- .Files.Get "files/rules.yaml" | fromYaml | toYaml | nindent 2 }}
{{- end }}
