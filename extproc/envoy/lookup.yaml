# The retry policy of a route for stored responses, less the predicate that envoy.yaml has. See requirements/pinning.py.
retry_on: connect-failure,retriable-status-codes,retriable-headers
retriable_status_codes: [404]
retriable_headers: [{name: x-saltgate-lookup}]  # lookup.lua sets it
num_retries: 32
retry_back_off: {base_interval: 0.001s, max_interval: 0.002s}
host_selection_retry_max_attempts: 200
