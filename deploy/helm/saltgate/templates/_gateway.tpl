{{/*
The files that describe the gateway, by name: gateway.yaml, and each CA that the values give as text.
docs/gateway.md explains the fields. A pod renders Envoy's config from them when it starts.
*/}}
{{- define "saltgate.files" -}}
{{- $files := dict }}
{{- $address := include "saltgate.anyAddress" . }}
{{- $gateway := pick .Values "settings" "rateLimit" "apiKeys" "trustedProxies" }}
{{- $_ := set $gateway "listen" (print $address ":8443") }}
{{- $_ := set $gateway "sidecar" (pick .Values.sidecar "workers") }}

{{- $_ := set $gateway "tls" false }}
{{- if eq (include "saltgate.scheme" .) "https" }}
  {{- $_ := set $gateway "tls" (dict "cert" "/etc/saltgate/tls/tls.crt" "key" "/etc/saltgate/tls/tls.key") }}
{{- end }}
{{- if and (.Values.httpRoute).parentRefs (not (hasKey $gateway "trustedProxies")) }}
  {{- $_ := set $gateway "trustedProxies" 1 }}
{{- end }}

{{- $pools := list }}
{{- range include "saltgate.pools" . | fromJsonArray }}
  {{- $url := printf "%s://%s%s:%d" (empty .tls | ternary "http" "https") (include "saltgate.name" $) .suffix (int .port) }}
  {{- $pool := set (pick . "name" "models" "ca" "serverName") "upstreams" (list $url) }}
  {{- $_ := include "saltgate.dropEmpty" (list $pool "ca" "serverName") }}
  {{- $_ := include "saltgate.moveCA" (list $pool $files) }}
  {{- if .name }}{{ $pools = append $pools $pool }}{{ else }}{{ $_ := merge $gateway $pool }}{{ end }}
{{- end }}
{{- with $pools }}{{ $_ := set $gateway "pools" . }}{{ end }}
{{- if include "saltgate.storesResponses" . }}{{ $_ := set $gateway "pinnedServices" true }}{{ end }}
{{- if .Values.picker.host }}{{ $_ := set $gateway "picker" (omit .Values.picker "matchLabels") }}{{ end }}

{{- with include "saltgate.issuers" . | fromJsonArray }}
  {{- range . }}
    {{- $_ := include "saltgate.dropEmpty" (list . "jwksUri" "jwks" "ca" "tenantClaim" "tenant") }}
    {{- $_ := include "saltgate.moveCA" (list . $files) }}
  {{- end }}
  {{- $_ := set $gateway "jwt" . }}
{{- end }}

{{- if .Values.usage.enabled }}{{ $_ := set $gateway "usage" (dict "enabled" true "listen" (print $address ":9902")) }}{{ end }}
{{- set $files "gateway.yaml" (print (toYaml $gateway) "\n") | toJson }}
{{- end }}


{{/* Removes those of a dictionary's fields that are empty: (list DICTIONARY FIELD...). */}}
{{- define "saltgate.dropEmpty" -}}
{{- range rest . }}
  {{- if not (get (first $) .) }}{{ $_ := unset (first $) . }}{{ end }}
{{- end }}
{{- end }}


{{/* Moves a `ca` that is PEM text into a file, and leaves that file's path in its place: (list HOLDER FILES). */}}
{{- define "saltgate.moveCA" -}}
{{- $holder := first . }}
{{- if and $holder.ca (not (hasPrefix "/" $holder.ca)) }}
  {{- $name := printf "ca-%s.pem" (sha256sum $holder.ca | trunc 12) }}
  {{- $_ := set (last .) $name $holder.ca }}
  {{- $_ := set $holder "ca" (print "/etc/envoy/" $name) }}
{{- end }}
{{- end }}


{{/* The flags by which `saltgate check` passes what the values ask for in so many words. */}}
{{- define "saltgate.accepted" -}}
{{- if .Values.picker.host }} --accept endpoint-picker{{ end }}
{{- if ne (.Values.settings.media | default "strict") "strict" }} --accept unscoped-media{{ end }}
{{- end }}
