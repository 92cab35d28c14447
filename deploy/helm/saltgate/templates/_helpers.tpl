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

{{/* For what must outlive the route: uninstalling could otherwise remove a gate while the route still leads to vLLM. */}}
{{- define "saltgate.kept" -}}
annotations: {helm.sh/resource-policy: keep, argocd.argoproj.io/sync-options: Delete=false}
{{- end }}

{{/* Each set of vLLM pods, under "all". The one for every other model comes last. */}}
{{- define "saltgate.pools" -}}
all:
  {{- range .Values.pools }}
  - {{ merge (dict "cluster" (print "vllm-" .name)) . (dict "port" $.Values.vllm.port) | toJson }}
  {{- end }}
  - {{ merge (dict "cluster" "vllm") .Values.vllm | toJson }}
{{- end }}

{{- define "saltgate.settings" -}}
{{- $settings := deepCopy .Values.settings }}
{{- if .Values.jwt.issuer }}
  {{- $claims := "metadata:envoy.filters.http.jwt_authn jwt" }}
  {{- $_ := set $settings "tenant" (print $claims " " (required "jwt.tenantClaim must name the tenant's claim" .Values.jwt.tenantClaim)) }}
  {{- with .Values.jwt.userClaim }}{{ $_ := set $settings "user" (print $claims " " .) }}{{ end }}
{{- end }}
{{- toJson (merge $settings (dict "tenant" "api-key")) }}
{{- end }}

{{/* Each worker's socket, under "all". */}}
{{- define "saltgate.sockets" -}}
all:
  {{- range until (int .Values.sidecar.workers) }}
  - /run/saltgate/sidecar.sock{{ if . }}.{{ . }}{{ end }}
  {{- end }}
{{- end }}

{{- define "saltgate.vllmKey" -}}
name: VLLM_API_KEY
valueFrom:
  secretKeyRef: {name: {{ .Values.secretName | quote }}, key: vllm-api-key, optional: true}
{{- end }}

{{/* The sidecar's container: (list $ ENVOY'S-GROUP FURTHER-FLAGS). */}}
{{- define "saltgate.container" -}}
{{- $ := first . -}}
name: saltgate
image: {{ print $.Values.image.repository ":" ($.Values.image.tag | default $.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $.Values.image.pullPolicy }}
restartPolicy: Always  # a native sidecar starts before Envoy, and stops after it
args:
  - serve
  - --listen=unix:/run/saltgate/sidecar.sock
  - --socket-mode=660
  - --secret-file=/etc/saltgate/state/secret
  - --tenants=/etc/saltgate/state/tenants.yaml
  - --workers={{ $.Values.sidecar.workers }}
  {{- range (include "saltgate.pools" $ | fromYaml).all }}
  - --upstream=http://{{ include "saltgate.name" $ }}-{{ .cluster }}.{{ $.Release.Namespace }}.svc:{{ .port }}
  {{- end }}
  {{- range index . 2 }}
  - {{ quote . }}
  {{- end }}
env:
  - {{ include "saltgate.vllmKey" $ | fromYaml | toJson }}
ports: [{name: saltgate, containerPort: 9464}]
startupProbe:
  httpGet: {path: /healthz, port: 9464}
  periodSeconds: 1
  timeoutSeconds: 3
  failureThreshold: 120
livenessProbe:
  httpGet: {path: /healthz, port: 9464}
  timeoutSeconds: 3
resources: {{ toJson $.Values.sidecar.resources }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: {{ index . 1 }}  # Envoy's group, which the socket's mode lets in
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
volumeMounts:
  - {name: saltgate-state, mountPath: /etc/saltgate/state, readOnly: true}  # no subPath, or changes would not arrive
  - {name: saltgate-socket, mountPath: /run/saltgate}
{{- end }}

{{- define "saltgate.volumes" -}}
- name: saltgate-state  # only the sidecar mounts it
  secret:
    secretName: {{ .Values.secretName | quote }}
    items: [{key: secret, path: secret}, {key: tenants.yaml, path: tenants.yaml}]
- {name: saltgate-socket, emptyDir: {}}
{{- end }}

{{/* The namespace and the labels of the pods in which Envoy and the sidecar run. */}}
{{- define "saltgate.gatewayPods" -}}
{{- if eq .Values.mode "standalone" -}}
namespace: {{ .Release.Namespace | quote }}
labels: {{ include "saltgate.selector" . | fromYaml | toJson }}
{{- else if eq .Values.mode "istio" -}}
namespace: {{ .Values.gateway.podNamespace | default "istio-ingress" | quote }}
labels: {{ toJson .Values.gateway.podLabels }}
{{- else -}}
namespace: {{ .Values.gateway.podNamespace | default "envoy-gateway-system" | quote }}
labels:
  gateway.envoyproxy.io/owning-gateway-namespace: {{ .Release.Namespace | quote }}
  gateway.envoyproxy.io/owning-gateway-name: {{ .Values.gateway.name | quote }}
{{- end }}
{{- end }}
