# The refusal of a response that a pool would store. replicas.py puts it in.
reply:
  status: 400
  body:
    inline_string: '{"error":{"message":"Responses of this model are not stored. Send store: false, without background or previous_response_id.","type":"invalid_request_error","param":"store","code":"refused_by_envoy"}}'

mapper:  # it changes nothing, and so keeps the later mappers from replacing that body
  filter:
    extension_filter:
      name: envoy.access_loggers.extension_filters.cel
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
        expression: response.code == 400 && response.code_details == 'direct_response'
