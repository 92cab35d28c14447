{{- /* What the schema can't say. A value that a mode would ignore is refused, since the operator relies on it. */}}
{{- $values := .Values }}
{{- $stores := contains "stored_responses" ($values.settings.open | default "") }}
{{- $features := dict "pools" $values.pools "picker" $values.picker.host "stored_responses in settings.open" $stores }}
{{- $chosen := list }}
{{- range $name, $value := $features }}{{ if $value }}{{ $chosen = append $chosen $name }}{{ end }}{{ end }}
{{- if gt (len $chosen) 1 }}
  {{- fail (printf "%s each decide on the replica, so only one of them can be used" (join " and " $chosen)) }}
{{- end }}
{{- if ne $values.mode "standalone" }}
  {{- $_ := merge $features (dict "jwt" $values.jwt.issuer "usage" $values.usage.enabled "settings.path-prefix" (get $values.settings "path-prefix")) }}
  {{- range $name, $value := $features }}{{ if $value }}{{ fail (printf "%s needs mode: standalone" $name) }}{{ end }}{{ end }}
  {{- $_ := required "gateway.name must name your Gateway" $values.gateway.name }}
  {{- $_ := required "gateway.hostname must name the host that clients call" $values.gateway.hostname }}
{{- end }}
{{- if and (eq $values.mode "envoy-gateway") (not $values.gateway.allowedCIDRs) }}
  {{- fail "gateway.allowedCIDRs must repeat your Gateway's allow-list, which our policy replaces. For everyone, give [0.0.0.0/0, '::/0']" }}
{{- end }}
{{- with $values.jwt }}
  {{- if and (not .issuer) (or .jwks .jwksUri .tenantClaim .audiences) }}{{ fail "jwt.issuer must name the issuer" }}{{ end }}
  {{- if and .issuer (not .audiences) }}{{ fail "jwt.audiences must name this service, or a token for any other would do" }}{{ end }}
  {{- if and .issuer (eq (empty .jwks) (empty .jwksUri)) }}{{ fail "Give one of jwt.jwksUri and jwt.jwks" }}{{ end }}
{{- end }}
{{- if and $values.picker.host $values.networkPolicy.enabled (not $values.picker.matchLabels) }}
  {{- fail "picker.matchLabels must name the picker's pods, or the network policy would keep it from vLLM's metrics" }}
{{- end }}
