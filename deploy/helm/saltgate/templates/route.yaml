{{- if (.Values.httpRoute).parentRefs }}
---
# Its name is not that of the route in 0.2.0's mode envoy-gateway, whose policies outlive an upgrade and would refuse everything.
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {{ include "saltgate.metadata" (list . "-route" dict) }}
spec:
  parentRefs: {{ toJson .Values.httpRoute.parentRefs }}
  {{- with .Values.httpRoute.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - matches: [{path: {type: PathPrefix, value: {{ get .Values.settings "path-prefix" | default "/" | quote }}}}]
      backendRefs: [{name: {{ include "saltgate.name" . }}, port: {{ include "saltgate.servicePort" . }}}]
      timeouts: {request: 0s}  # none: a Gateway's default, often 15 s, cuts generations
{{- with .Values.httpRoute.backendTLS }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: BackendTLSPolicy
metadata: {{ include "saltgate.metadata" (list $ "" dict) }}
spec:
  targetRefs: [{group: "", kind: Service, name: {{ include "saltgate.name" $ }}}]
  validation: {{ toJson . }}
{{- end }}
{{- end }}
