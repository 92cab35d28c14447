#!/usr/bin/env bash
# Runs Envoy in its own image. On SIGTERM it lets the requests in progress finish, which Envoy alone would cut.
# The image has no curl, so bash speaks to the admin port.
set -u

admin() (
  exec 3<>"/dev/tcp/127.0.0.1/${ADMIN_PORT:-9901}" || exit
  printf '%s HTTP/1.1\r\nhost: admin\r\ncontent-length: 0\r\nconnection: close\r\n\r\n' "$1" >&3
  cat <&3
)

drain() {
  admin 'POST /drain_listeners?graceful' >/dev/null
  sleep 1
  while admin 'GET /stats?filter=downstream_rq_active' | grep -v '^http\.admin\.' | grep -q 'active: [1-9]'; do sleep 1; done
  sleep 1  # for the last bytes and log lines
  kill "$pid"
}

envoy --config-path "${ENVOY_CONFIG:-/etc/envoy/envoy.yaml}" --disable-hot-restart --log-level warn \
  --drain-strategy immediate --drain-time-s 1 --file-flush-interval-msec 500 "$@" &
pid=$!
trap drain TERM
wait "$pid" || wait "$pid"  # a signal interrupts the first
