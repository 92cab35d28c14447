{{- /*
What the schema can't say. A value that would be ignored is refused, since the operator relies on it.
`saltgate check` judges gateway.yaml in full. The commonest mistakes in it are caught here too, before anything is installed.
*/}}
{{- $values := .Values }}
{{- $route := $values.httpRoute | default dict }}
{{- $hasTLS := eq (include "saltgate.scheme" .) "https" }}
{{- $issuers := include "saltgate.issuers" . | fromJsonArray }}

{{- if eq (toString $values.enabled) "false" }}
  {{- fail "enabled: false takes effect only in a parent chart, whose dependency on this one says `condition: saltgate.enabled`" }}
{{- end }}

{{- if and (not $route.parentRefs) (or $route.hostnames $route.backendTLS) }}
  {{- fail "httpRoute.parentRefs must name your Gateway" }}
{{- end }}
{{- if and $route.parentRefs $hasTLS (not $route.backendTLS) }}
  {{- fail "With tls: true, httpRoute.backendTLS must say how the Gateway checks our certificate, or it would speak plain HTTP" }}
{{- end }}
{{- if and $route.backendTLS (not $hasTLS) }}{{ fail "httpRoute.backendTLS needs tls: true" }}{{ end }}
{{- if and (not $hasTLS) (ne $values.tlsSecretName "saltgate-tls") }}{{ fail "tlsSecretName needs tls: true" }}{{ end }}
{{- if and (not $hasTLS) (not (kindIs "bool" $values.tls)) (ne $values.service.type "ClusterIP") }}
  {{- fail "With httpRoute our Envoy speaks plain HTTP, which this service.type would offer outside the cluster. Use ClusterIP, or set tls" }}
{{- end }}

{{- range include "saltgate.pools" . | fromJsonArray }}
  {{- if and (not .tls) (or .ca .serverName) }}
    {{- fail (printf "ca and serverName need tls: true beside them, in %s" (empty .name | ternary "vllm" (print "the pool " .name))) }}
  {{- end }}
{{- end }}

{{- range $issuers }}
  {{- if not .issuer }}{{ fail "jwt.issuer must name the issuer" }}{{ end }}
  {{- if not .audiences }}{{ fail "jwt.audiences must name this service, or a token for any other would do" }}{{ end }}
  {{- if eq (empty .jwks) (empty .jwksUri) }}{{ fail "Give one of jwt.jwksUri and jwt.jwks" }}{{ end }}
  {{- if and .ca (not .jwksUri) }}{{ fail "jwt.ca needs jwt.jwksUri" }}{{ end }}
  {{- if eq (empty .tenant) (empty .tenantClaim) }}{{ fail "Give one of jwt.tenantClaim and jwt.tenant" }}{{ end }}
{{- end }}
{{- if and $issuers (pick $values.settings "tenant" "user") }}
  {{- fail "settings.tenant and settings.user can't stand beside jwt. Use jwt.tenantClaim and jwt.userClaim, and apiKeys: true for keys" }}
{{- end }}
{{- if not (or $issuers (include "saltgate.takesKeys" .)) }}{{ fail "apiKeys: false needs jwt, or nobody could call" }}{{ end }}

{{- if and $values.picker.host (include "saltgate.storesResponses" .) }}
  {{- fail "picker and stored_responses in settings.open each decide on the replica, so only one of them can be used" }}
{{- end }}
{{- if and $values.picker.matchLabels (not $values.picker.host) }}{{ fail "picker.host must name the picker's Service" }}{{ end }}
{{- if and $values.picker.host $values.networkPolicy.enabled (not $values.picker.matchLabels) }}
  {{- fail "picker.matchLabels must name the picker's pods, or the network policy would keep it from vLLM's metrics" }}
{{- end }}
{{- if and $values.networkPolicy.monitoringLabels (not $values.networkPolicy.enabled) }}
  {{- fail "networkPolicy.monitoringLabels needs networkPolicy.enabled" }}
{{- end }}

{{- /* The sidecar's flags for settings are only defaults, which Envoy overrides, and the others must agree with Envoy's config. */}}
{{- range $values.sidecar.extraArgs }}
  {{- if regexMatch "^--(deployment|tenant|user|scope|client-salt|open|drop|path-prefix|media|connector|config|listen|workers|upstream|upstream-ca|admin)(=|$)" . }}
    {{- fail (printf "sidecar.extraArgs can't hold %s, which the chart's own values decide" .) }}
  {{- end }}
{{- end }}
