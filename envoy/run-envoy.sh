#!/usr/bin/env bash
# Runs Envoy in its own image. On SIGTERM it lets the requests in progress finish, which Envoy alone would cut.
# The image has no curl, so bash speaks to the admin port.
set -u

admin() (
  exec 3<>"/dev/tcp/127.0.0.1/${ADMIN_PORT:-9901}" || exit
  printf '%s HTTP/1.1\r\nhost: admin\r\ncontent-length: 0\r\nconnection: close\r\n\r\n' "$1" >&3
  cat <&3
)

traffic() {
  admin 'GET /stats?filter=downstream_' | grep -E '^http\..*_(cx_active|rq_active|rq_total):' | grep -v '^http\.admin\.'
}

# A connection that is idle can still bring one request. So we wait until none is left, or until all have been silent
# for six seconds, which is longer than the Python SDKs keep one.
drain() {
  local now before='' silent=0
  admin 'POST /drain_listeners?graceful' >/dev/null
  sleep 1  # until then Envoy takes new connections
  while [ "$silent" -lt 6 ]; do
    sleep 1
    now=$(traffic)
    if ! grep -q 'cx_active: [1-9]' <<<"$now"; then
      sleep 1  # for the last log lines
      break
    fi
    if [ "$now" != "$before" ] || grep -q 'rq_active: [1-9]' <<<"$now"; then silent=0; else silent=$((silent + 1)); fi
    before=$now
  done
  kill "$pid"
}

# Envoy sends vLLM's key as it finds it. The sidecar takes white space off its ends, such as a file's last newline.
key=${VLLM_API_KEY:-}
key=${key#"${key%%[![:space:]]*}"}
export VLLM_API_KEY=${key%"${key##*[![:space:]]}"}

envoy --config-path "${ENVOY_CONFIG:-/etc/envoy/envoy.yaml}" --disable-hot-restart --log-level warn \
  --drain-strategy immediate --drain-time-s 1 --file-flush-interval-msec 500 "$@" &
pid=$!
trap drain TERM
wait "$pid" || wait "$pid"  # a signal interrupts the first
