# The parts of an endpoint picker, such as llm-d's. picker.py puts them in.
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

# On the routes to pools. The filters of a request are settled before its model is known, but their modes are not.
silent:
  "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExtProcPerRoute
  overrides:
    processing_mode: {request_header_mode: SKIP, response_header_mode: SKIP}

engine:
  type: ORIGINAL_DST
  lb_policy: CLUSTER_PROVIDED
  original_dst_lb_config: {use_http_header: true, http_header_name: x-gateway-destination-endpoint}

cluster:
  name: picker
  type: STRICT_DNS
  dns_lookup_family: V4_PREFERRED

tls:
  name: envoy.transport_sockets.tls
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext
    common_tls_context: {alpn_protocols: [h2]}
