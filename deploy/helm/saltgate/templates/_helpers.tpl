{{/*
`helm upgrade --reuse-values` takes no defaults from this chart. So no template counts on a value that 0.2.0 lacked.
A template can only return text: one that has more to say returns JSON, and one that says no returns nothing.
*/}}

{{- define "saltgate.name" -}}
{{ ternary .Release.Name (printf "%s-saltgate" .Release.Name) (contains "saltgate" .Release.Name) | trunc 40 | trimSuffix "-" }}
{{- end }}

{{- define "saltgate.selector" -}}
app.kubernetes.io/name: saltgate
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* An object's metadata: (list $ NAME'S-SUFFIX FURTHER-METADATA). */}}
{{- define "saltgate.metadata" -}}
{{- $ := first . }}
{{- $labels := include "saltgate.selector" $ | fromYaml }}
{{- $own := dict "name" (print (include "saltgate.name" $) (index . 1)) "namespace" $.Release.Namespace "labels" $labels }}
{{- mergeOverwrite $own (deepCopy (index . 2)) | toJson }}
{{- end }}

{{- define "saltgate.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* Each set of vLLM pods, with the suffix of its Service's name. The one for every other model comes last. */}}
{{- define "saltgate.pools" -}}
{{- $pools := list }}
{{- range .Values.pools }}
  {{- $pools = append $pools (merge (dict "suffix" (print "-vllm-" .name)) . (dict "port" $.Values.vllm.port)) }}
{{- end }}
{{- append $pools (merge (dict "suffix" "-vllm") .Values.vllm) | toJson }}
{{- end }}

{{/* The issuers of tokens, as a list. A single one with nothing filled in, as in 0.2.0's values.yaml, is none. */}}
{{- define "saltgate.issuers" -}}
{{- $jwt := .Values.jwt | default list }}
{{- if kindIs "slice" $jwt }}
  {{- toJson $jwt }}
{{- else if omit $jwt "userClaim" | values | compact }}
  {{- list $jwt | toJson }}
{{- else }}
  {{- list | toJson }}
{{- end }}
{{- end }}

{{- define "saltgate.takesKeys" -}}
{{- if kindIs "bool" .Values.apiKeys }}
  {{- if .Values.apiKeys }}yes{{ end }}
{{- else if not (include "saltgate.issuers" . | fromJsonArray) }}yes{{ end }}
{{- end }}

{{- define "saltgate.storesResponses" -}}
{{- if contains "stored_responses" (.Values.settings.open | default "") }}yes{{ end }}
{{- end }}

{{/* What our Envoy speaks, http or https. It is also the name of its port. */}}
{{- define "saltgate.scheme" -}}
{{- if kindIs "bool" .Values.tls }}
  {{- ternary "https" "http" .Values.tls }}
{{- else }}
  {{- ternary "https" "http" (empty (.Values.httpRoute).parentRefs) }}
{{- end }}
{{- end }}

{{- define "saltgate.servicePort" -}}
{{ .Values.service.port | default (eq (include "saltgate.scheme" .) "https" | ternary 443 80) }}
{{- end }}

{{- define "saltgate.anyAddress" -}}
{{ if .Values.ipv6 }}[::]{{ else }}0.0.0.0{{ end }}
{{- end }}

{{- define "saltgate.podSecurityContext" -}}
{{- $context := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- $given := dict "runAsUser" 10001 "runAsGroup" 10001 "fsGroup" 10001 }}
{{- if hasKey .Values "podSecurityContext" }}{{ $given = .Values.podSecurityContext }}{{ end }}
{{- range $name, $value := $given }}
  {{- if not (kindIs "invalid" $value) }}{{ $_ := set $context $name $value }}{{ end }}
{{- end }}
{{- toJson $context }}
{{- end }}

{{- define "saltgate.containerSecurityContext" -}}
{allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
{{- end }}

{{- define "saltgate.vllmKey" -}}
{name: VLLM_API_KEY, valueFrom: {secretKeyRef: {name: {{ quote .Values.secretName }}, key: vllm-api-key, optional: true}}}
{{- end }}
