-- Envoy asks one replica after another for a stored response. A 404 stands only if every one that was asked gave it.
local function count(handle, name, more)
  local metadata = handle:streamInfo():dynamicMetadata()
  local number = ((metadata:get("saltgate.lookup") or {})[name] or 0) + more
  metadata:set("saltgate.lookup", name, number)
  return number
end

function envoy_on_request(handle)
  count(handle, "asked", 1)
end

function envoy_on_response(handle)
  local headers = handle:headers()
  if headers:get(":status") == "404" and count(handle, "denied", 1) < count(handle, "asked", 0) then
    headers:replace(":status", "503")
    headers:replace("x-saltgate-lookup", "incomplete")
  end
end
