-- Notes a request's tenant, and the model and the token counts as its reply goes by. Envoy's json_to_metadata would
-- hold a whole reply in memory, and fail one that exceeds the buffer. A stream is read as one JSON object after another.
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

-- Envoy drops a dot at either end of a label, so two names could share a counter. Such a dot is written as %2E.
local function label(name)
  local escaped = name:gsub("%%(2[5E])", "%%25%1"):gsub("^%.", "%%2E"):gsub("%.$", "%%2E")
  return escaped
end

local function note_tenant(handle)
  local metadata = handle:streamInfo():dynamicMetadata()
  local marker = metadata:get("saltgate")
  if marker and marker.tenant then metadata:set("usage", "tenant", label(marker.tenant)) end
end

local function publish(handle, seen)
  local metadata = handle:streamInfo():dynamicMetadata()
  local name = (seen.model or ""):match('"(.*)"') or ""
  metadata:set("usage", "model", label((name:gsub('\\(["\\/])', "%1"))))
  if not seen.input then return end
  local function count(field) return tonumber(seen[field] or "") or 0 end
  -- The messages API leaves what it read from the cache, or wrote to it, out of input_tokens.
  metadata:set("usage", "prompt", string.format("%d", count("input") + count("read") + count("written")))
  metadata:set("usage", "cached", string.format("%d", count("cached") + count("read")))
  metadata:set("usage", "completion", string.format("%d", count("output")))
end

function envoy_on_request(handle)
  note_tenant(handle)  -- the client may leave before there is a reply
end

function envoy_on_response(handle)
  note_tenant(handle)  -- a request that the sidecar refused never came by
  -- Only an endpoint that runs the model has a scope. There vLLM names the model; elsewhere it may echo the client.
  local marker = handle:streamInfo():dynamicMetadata():get("saltgate")
  if not (marker and marker.scope) or handle:headers():get(":status") ~= "200" then return end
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
