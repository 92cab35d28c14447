{{/* The pieces of Envoy's config that envoy.yaml doesn't have. _envoy.tpl puts them in. */}}

{{/* (list CLUSTER HOST PORT) */}}
{{- define "saltgate.hosts" -}}
cluster_name: {{ first . }}
endpoints: [{lb_endpoints: [{endpoint: {address: {socket_address: {address: {{ index . 1 | quote }}, port_value: {{ last . }}}}}}]}]
{{- end }}

{{/* A route's condition on the marker: (list KEY MATCHER). */}}
{{- define "saltgate.marked" -}}
- {filter: saltgate, path: [{key: {{ first . }}}], value: {{ last . | toJson }}}
{{- end }}

{{/* (list $ NAME) */}}
{{- define "saltgate.lua" -}}
name: saltgate.{{ last . }}
typed_config:
  "@type": type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua
  default_source_code: {inline_string: {{ (first .).Files.Get (printf "files/%s.lua" (last .)) | toJson }}}
{{- end }}

{{- define "saltgate.jwtFilter" -}}
name: envoy.filters.http.jwt_authn
typed_config:
  "@type": type.googleapis.com/envoy.extensions.filters.http.jwt_authn.v3.JwtAuthentication
  providers:
    idp:
      issuer: {{ quote .issuer }}
      audiences: {{ toJson .audiences }}
      {{- if .jwksUri }}
      remote_jwks:
        http_uri: {uri: {{ quote .jwksUri }}, cluster: jwks, timeout: 5s}
        async_fetch: {}
      {{- else }}
      local_jwks: {inline_string: {{ toJson .jwks }}}
      {{- end }}
      from_headers: [{name: authorization, value_prefix: "Bearer "}]  # not from the query string, which vLLM logs
      payload_in_metadata: jwt
  rules: [{match: {prefix: /}, requires: {provider_name: idp}}]
{{- end }}

{{- define "saltgate.jwksCluster" -}}
{{- $url := urlParse .jwksUri }}
{{- $port := regexFind ":[0-9]+$" $url.host | trimPrefix ":" | default 443 -}}
name: jwks
type: LOGICAL_DNS
dns_lookup_family: V4_PREFERRED
load_assignment: {{ include "saltgate.hosts" (list "jwks" $url.hostname $port) | fromYaml | toJson }}
transport_socket:
  name: envoy.transport_sockets.tls
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext
    sni: {{ quote $url.hostname }}
    common_tls_context:
      validation_context:
        trusted_ca: {filename: /etc/ssl/certs/ca-certificates.crt}
        match_typed_subject_alt_names: [{san_type: DNS, matcher: {exact: {{ quote $url.hostname }}}}]
{{- end }}

{{- define "saltgate.pickerBlocks" -}}
{{- $picker := .root.Values.picker -}}
filter:
  name: endpoint-picker
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
    grpc_service: {envoy_grpc: {cluster_name: picker}}
    message_timeout: 60s
    processing_mode:
      request_header_mode: SEND
      request_body_mode: FULL_DUPLEX_STREAMED
      request_trailer_mode: SEND
      response_header_mode: SEND
      response_body_mode: FULL_DUPLEX_STREAMED
      response_trailer_mode: SEND
strip:
  name: strip-x-gateway-destination-endpoint
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.http.early_header_mutation.header_mutation.v3.HeaderMutation
    mutations: [{remove: x-gateway-destination-endpoint}]
engine:
  type: ORIGINAL_DST
  lb_policy: CLUSTER_PROVIDED
  original_dst_lb_config: {use_http_header: true, http_header_name: x-gateway-destination-endpoint}
cluster:
  name: picker
  type: STRICT_DNS
  dns_lookup_family: V4_PREFERRED
  load_assignment: {{ include "saltgate.hosts" (list "picker" $picker.host $picker.port) | fromYaml | toJson }}
  circuit_breakers: {{ toJson .sidecar.circuit_breakers }}
  typed_extension_protocol_options: {{ toJson .sidecar.typed_extension_protocol_options }}
  {{- if $picker.tls }}
  transport_socket:
    name: envoy.transport_sockets.tls
    typed_config:
      "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext
      common_tls_context: {alpn_protocols: [h2]}
  {{- end }}
{{- end }}
