{{/*
Envoy's config. files/ links to the files from which `saltgate patch` takes its own parts, so nothing is written twice.
"saltgate.parts" reads envoy.yaml, and names its parts. Each other template changes those in place, for one value.
*/}}

{{- define "saltgate.parts" -}}
{{- $_ := set . "config" (.root.Files.Get "files/envoy.yaml" | fromYaml) }}
{{- $_ := set . "listener" (first .config.static_resources.listeners) }}
{{- $_ := set . "manager" (first (first .listener.filter_chains).filters).typed_config }}
{{- $_ := set . "host" (first .manager.route_config.virtual_hosts) }}
{{- $_ := set . "sidecar" (first .config.static_resources.clusters) }}
{{- $_ := set . "engine" (last .config.static_resources.clusters) }}
{{- $_ := set . "settings" (include "saltgate.settings" .root | fromYaml) }}
{{- $filters := dict }}
{{- range .manager.http_filters }}{{ $_ := set $filters .name . }}{{ end }}
{{- $_ := set . "filters" $filters }}
{{- $_ := set . "processor" (get $filters "envoy.filters.http.ext_proc").typed_config }}

{{- $metadata := list }}
{{- range $name, $value := .settings }}{{ $metadata = append $metadata (dict "key" (print "saltgate-" $name) "value" $value) }}{{ end }}
{{- $_ := set .processor.grpc_service "initial_metadata" $metadata }}

{{- $workers := list }}
{{- range (include "saltgate.sockets" .root | fromYaml).all }}
  {{- $workers = append $workers (dict "endpoint" (dict "address" (dict "pipe" (dict "path" .)))) }}
{{- end }}
{{- $_ := set (first .sidecar.load_assignment.endpoints) "lb_endpoints" $workers }}

{{- $limit := (get $filters "saltgate.rate_limit").typed_config }}
{{- $bucket := dict "max_tokens" .root.Values.rateLimit.burst "tokens_per_fill" .root.Values.rateLimit.perSecond }}
{{- range list $limit (first $limit.descriptors) }}{{ $_ := mergeOverwrite .token_bucket $bucket }}{{ end }}
{{- end }}


{{- define "saltgate.envoyConfig" -}}
{{- $parts := dict "root" . }}
{{- $_ := include "saltgate.parts" $parts }}
{{- $_ := include "saltgate.smallBuffers" $parts }}
{{- if get $parts.settings "path-prefix" }}{{ $_ := include "saltgate.pathPrefix" $parts }}{{ end }}
{{- $_ := include "saltgate.replicas" $parts }}
{{- if contains "stored_responses" ($parts.settings.open | default "") }}{{ $_ := include "saltgate.pinning" $parts }}{{ end }}
{{- if .Values.jwt.issuer }}{{ $_ := include "saltgate.jwt" $parts }}{{ end }}
{{- if .Values.picker.host }}{{ $_ := include "saltgate.picker" $parts }}{{ end }}
{{- if .Values.usage.enabled }}{{ $_ := include "saltgate.usage" $parts }}{{ end }}
{{- toYaml $parts.config }}
{{- end }}


{{/* As under `up`: Envoy holds little of a reply that isn't read. */}}
{{- define "saltgate.smallBuffers" -}}
{{- $_ := set .host "request_body_buffer_limit" .manager.http2_protocol_options.initial_stream_window_size }}
{{- $_ := set .manager.http2_protocol_options "initial_stream_window_size" 262144 }}
{{- range list .listener .engine }}{{ $_ := set . "per_connection_buffer_limit_bytes" 262144 }}{{ end }}
{{- end }}


{{- define "saltgate.pathPrefix" -}}
{{- $route := first .host.routes }}
{{- $_ := set $route.match "prefix" (print (get .settings "path-prefix") "/") }}
{{- $_ := set $route.route "prefix_rewrite" "/" }}
{{- end }}


{{/* A cluster for each pool, which the body's model chooses. */}}
{{- define "saltgate.replicas" -}}
{{- $clusters := list .sidecar }}
{{- $routes := list }}
{{- range $pool := (include "saltgate.pools" .root | fromYaml).all }}
  {{- $cluster := set (deepCopy $.engine) "name" $pool.cluster }}
  {{- $service := print (include "saltgate.name" $.root) "-" $pool.cluster }}
  {{- $_ := set $cluster "load_assignment" (include "saltgate.hosts" (list $pool.cluster $service $pool.port) | fromYaml) }}
  {{- $clusters = append $clusters $cluster }}
  {{- $route := deepCopy (first $.host.routes) }}
  {{- $_ := set $route.route "cluster" $pool.cluster }}
  {{- range $pool.models }}
    {{- $model := deepCopy $route }}
    {{- $_ := set $model.match "dynamic_metadata" (include "saltgate.marked" (list "model" (dict "string_match" (dict "exact" .))) | fromYamlArray) }}
    {{- $routes = append $routes $model }}
    {{- $_ := set $.processor "route_cache_action" "CLEAR" }}
  {{- else }}
    {{- $routes = append $routes $route }}
  {{- end }}
{{- end }}
{{- $_ := set .config.static_resources "clusters" $clusters }}
{{- $_ := set .host "routes" $routes }}
{{- $_ := set . "engine" (last $clusters) }}
{{- end }}


{{/* extproc/envoy/requirements/pinning.py gives the reasons. */}}
{{- define "saltgate.pinning" -}}
{{- $twin := set (omit (deepCopy .engine) "health_checks") "name" "vllm-pinned" }}
{{- $service := print (include "saltgate.name" .root) "-vllm-pinned" }}
{{- $_ := set $twin "load_assignment" (include "saltgate.hosts" (list $twin.name $service .root.Values.vllm.port) | fromYaml) }}
{{- $_ := unset $twin.common_lb_config "consistent_hashing_lb_config" }}
{{- $options := first (values $twin.typed_extension_protocol_options) }}
{{- $lookup := include "saltgate.lua" (list .root "lookup") | fromYaml }}
{{- $_ := set $options "http_filters" (list (first $options.http_filters) $lookup (last $options.http_filters)) }}
{{- $_ := include "saltgate.addCluster" (list . $twin) }}

{{- $route := deepCopy (first .host.routes) }}
{{- $_ := set $route.match "dynamic_metadata" (include "saltgate.marked" (list "pinned" (dict "bool_match" true)) | fromYamlArray) }}
{{- $search := merge (.root.Files.Get "files/lookup.yaml" | fromYaml) (pick $route.route.retry_policy "retry_host_predicate") }}
{{- $_ := set (set $route.route "cluster" $twin.name) "retry_policy" $search }}
{{- $_ := set .host "routes" (prepend .host.routes $route) }}
{{- $_ := set .processor "route_cache_action" "CLEAR" }}
{{- end }}


{{- define "saltgate.jwt" -}}
{{- $jwt := .root.Values.jwt }}
{{- $_ := include "saltgate.addFilter" (list . "envoy.filters.http.ext_proc" (include "saltgate.jwtFilter" $jwt | fromYaml)) }}
{{- $_ := set .processor.metadata_options "forwarding_namespaces" (dict "untyped" (list "envoy.filters.http.jwt_authn")) }}
{{- if $jwt.jwksUri }}{{ $_ := include "saltgate.addCluster" (list . (include "saltgate.jwksCluster" $jwt | fromYaml)) }}{{ end }}
{{- end }}


{{/* The picker names a replica in a header, which a client must not be able to set. */}}
{{- define "saltgate.picker" -}}
{{- $blocks := include "saltgate.pickerBlocks" . | fromYaml }}
{{- $_ := include "saltgate.addFilter" (list . "envoy.filters.http.router" $blocks.filter) }}
{{- $_ := include "saltgate.addCluster" (list . $blocks.cluster) }}
{{- $_ := set .manager "early_header_mutation_extensions" (list $blocks.strip) }}
{{- range list "load_assignment" "health_checks" "common_lb_config" "dns_lookup_family" "dns_refresh_rate" "ignore_health_on_host_removal" }}
  {{- $_ := unset $.engine . }}
{{- end }}
{{- $_ := mergeOverwrite .engine $blocks.engine }}
{{- range list "hash_policy" "retry_policy" }}{{ $_ := unset (first $.host.routes).route . }}{{ end }}
{{- $_ := unset (get .filters "envoy.filters.http.health_check").typed_config.cluster_min_healthy_percentages "vllm" }}
{{- end }}


{{- define "saltgate.usage" -}}
{{- $blocks := .root.Files.Get "files/usage.yaml" | fromYaml }}
{{- $_ := include "saltgate.addFilter" (list . "envoy.filters.http.router" (include "saltgate.lua" (list .root "usage") | fromYaml)) }}
{{- $_ := set .manager "access_log" (concat .manager.access_log $blocks.loggers) }}
{{- $_ := set .host "request_headers_to_remove" (list "accept-encoding") }}
{{- $_ := set $blocks.listener "address" (dict "socket_address" (dict "address" "0.0.0.0" "port_value" 9902)) }}
{{- $_ := set .config.static_resources "listeners" (list .listener $blocks.listener) }}
{{- $admin := .config.admin.address.socket_address }}
{{- $_ := set $blocks.cluster "load_assignment" (include "saltgate.hosts" (list $blocks.cluster.name $admin.address $admin.port_value) | fromYaml) }}
{{- $_ := include "saltgate.addCluster" (list . $blocks.cluster) }}
{{- end }}


{{/* (list PARTS NEXT-FILTER'S-NAME FILTER) */}}
{{- define "saltgate.addFilter" -}}
{{- $filters := list }}
{{- range (first .).manager.http_filters }}
  {{- if eq .name (index $ 1) }}{{ $filters = append $filters (last $) }}{{ end }}
  {{- $filters = append $filters . }}
{{- end }}
{{- $_ := set (first .).manager "http_filters" $filters }}
{{- end }}

{{/* (list PARTS CLUSTER) */}}
{{- define "saltgate.addCluster" -}}
{{- $static := (first .).config.static_resources }}
{{- $_ := set $static "clusters" (append $static.clusters (last .)) }}
{{- end }}
