# The four blocks that usage.py adds to a config.

filter:
  name: saltgate.usage
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua
    default_source_code:
      inline_string: |
        -- Notes the model and the token counts as a reply goes by. Envoy's json_to_metadata would hold a whole reply
        -- in memory, and fail one that exceeds the buffer. A stream is read as one JSON object after another.
        -- Only these paths count: deeper in a reply, a client can have fields of the same names echoed.
        local DETAILS = {cached_tokens = "cached"}
        local USAGE = {
          prompt_tokens = "input", completion_tokens = "output", prompt_tokens_details = DETAILS,
          input_tokens = "input", output_tokens = "output", input_tokens_details = DETAILS,
          cache_read_input_tokens = "read", cache_creation_input_tokens = "written",
        }
        local REPLY = {model = "model", usage = USAGE}
        local TOP = {model = "model", usage = USAGE, message = REPLY, response = REPLY}
        local QUOTE, BACKSLASH, COLON, COMMA, OBJECT, END_OBJECT, ARRAY, END_ARRAY = string.byte('"\\:,{}[]', 1, 8)

        local function publish(handle, seen)
          local metadata = handle:streamInfo():dynamicMetadata()
          local name = (seen.model or ""):match('"(.*)"') or ""
          metadata:set("usage", "model", (name:gsub('\\(["\\/])', "%1")))
          if not seen.input then return end
          local function count(field) return tonumber(seen[field] or "") or 0 end
          -- The messages API leaves what it read from the cache, or wrote to it, out of input_tokens.
          metadata:set("usage", "prompt", string.format("%d", count("input") + count("read") + count("written")))
          metadata:set("usage", "cached", string.format("%d", count("cached") + count("read")))
          metadata:set("usage", "completion", string.format("%d", count("output")))
        end

        function envoy_on_response(handle)
          if handle:headers():get(":status") ~= "200" then return end
          local seen = {}  -- a stream's counts are running totals, so each replaces the one before
          local fields, depth = {}, 0  -- for each open bracket, the table above that applies in it, if any
          local quoted, escaped = false, false
          local field  -- what those tables say of the value that is being read
          local from, earlier = nil, ""  -- where a wanted key or value starts, and its part in earlier chunks
          for chunk in handle:bodyChunks() do
            local data, changed = chunk:getBytes(0, chunk:length()), false
            for at = 1, #data do
              local byte = data:byte(at)
              if escaped then
                escaped = false
              elseif quoted then
                quoted, escaped = byte ~= QUOTE, byte == BACKSLASH
              elseif byte == QUOTE then
                quoted = depth > 0
              elseif byte == OBJECT or byte == ARRAY then
                depth = depth + 1
                fields[depth] = byte == OBJECT and (depth == 1 and TOP or type(field) == "table" and field)
                field, from, earlier = nil, fields[depth] and at + 1, ""
              elseif byte == COLON and from then
                field = fields[depth][(earlier .. data:sub(from, at - 1)):match('"(.*)"')]
                from, earlier = type(field) == "string" and at + 1, ""
              elseif depth > 0 and (byte == COMMA or byte == END_OBJECT or byte == END_ARRAY) then
                if field and from then
                  local value = earlier .. data:sub(from, at - 1)
                  seen[field], changed = value, changed or seen[field] ~= value
                end
                if byte ~= COMMA then depth = depth - 1 end
                field, from, earlier = nil, byte == COMMA and fields[depth] and at + 1, ""
              end
            end
            if from then from, earlier = 1, earlier .. data:sub(from) end
            if changed then publish(handle, seen) end  -- at once, because the client may leave before the end
          end
        end

logger:
  name: envoy.access_loggers.stats
  filter:
    extension_filter:
      name: envoy.access_loggers.extension_filters.cel
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
        # On these paths vLLM names the model that it ran. On some that saltgate keeps closed, it echoes the client.
        expression: >-
          'usage' in metadata.filter_metadata && request.url_path.matches(
          '/(completions|batch|responses|messages|embeddings|pooling|classify|score|rerank|generative_scoring)$')
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.access_loggers.stats.v3.Config
    stats_scope: {prefix: saltgate, max_counters: 100000}
    counters:
      - stat:
          name: prompt_tokens_total
          tags: &labels
            - {name: tenant, value_format: "%DYNAMIC_METADATA(saltgate:tenant)%"}
            - {name: model, value_format: "%DYNAMIC_METADATA(usage:model)%"}
        value_format: "%CEL('prompt' in metadata.filter_metadata.usage ? metadata.filter_metadata.usage.prompt : '0')%"
      - stat: {name: cached_tokens_total, tags: *labels}
        value_format: "%CEL('prompt' in metadata.filter_metadata.usage ? metadata.filter_metadata.usage.cached : '0')%"
      - stat: {name: completion_tokens_total, tags: *labels}
        value_format: "%CEL('prompt' in metadata.filter_metadata.usage ? metadata.filter_metadata.usage.completion : '0')%"
      - stat: {name: replies_total, tags: *labels}
        value_fixed: 1
      - stat: {name: replies_without_usage_total, tags: *labels}
        value_format: "%CEL('prompt' in metadata.filter_metadata.usage ? '0' : '1')%"

listener:
  name: metrics
  enable_reuse_port: false  # or a second gateway would share the port in silence
  filter_chains:
    - filters:
        - name: envoy.filters.network.http_connection_manager
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
            stat_prefix: metrics
            request_headers_timeout: 30s
            common_http_protocol_options: {idle_timeout: 120s}
            route_config:
              virtual_hosts:
                - name: metrics
                  domains: ["*"]
                  routes:  # the admin's other pages can stop Envoy and show its config
                    - match: {path: /stats/prometheus, headers: [{name: ":method", string_match: {exact: GET}}]}
                      route: {cluster: envoy_admin}
            http_filters:
              - name: envoy.filters.http.router
                typed_config:
                  "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

cluster:
  name: envoy_admin
  load_assignment: {cluster_name: envoy_admin}
