# Run by `make test-rules`.
rule_files: [rules.yaml]
tests:
  - name: secrets that differ for longer than a rollout
    interval: 1m
    input_series:
      - {series: 'saltgate_secret_info{instance="a", fingerprint="1"}', values: 1x20}
      - {series: 'saltgate_secret_info{instance="b", fingerprint="1"}', values: 1x20}
      - {series: 'saltgate_secret_info{instance="c", fingerprint="2"}', values: _x10 1x10}
    alert_rule_test:
      - {alertname: SaltgateSecretsDiffer, eval_time: 9m, exp_alerts: []}
      - {alertname: SaltgateSecretsDiffer, eval_time: 12m, exp_alerts: []}
      - alertname: SaltgateSecretsDiffer
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Replicas have different secrets, so tenants lose cache hits. Give them all the same one."}

  - name: a tenants file that stays stale
    interval: 1m
    input_series:
      - {series: 'saltgate_tenants_stale', values: 0 1 0 1 1 1 0}
    alert_rule_test:
      - {alertname: SaltgateTenantsStale, eval_time: 1m, exp_alerts: []}
      - {alertname: SaltgateTenantsStale, eval_time: 4m, exp_alerts: []}
      - {alertname: SaltgateTenantsStale, eval_time: 6m, exp_alerts: []}
      - alertname: SaltgateTenantsStale
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "The tenants file on disk is not in force, so a revoked key may still work. The sidecar's log says why."}

  - name: a secret file that stays stale
    interval: 1m
    input_series:
      - {series: 'saltgate_secret_stale', values: 0 1 1 1}
    alert_rule_test:
      - {alertname: SaltgateSecretStale, eval_time: 2m, exp_alerts: []}
      - alertname: SaltgateSecretStale
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "The secret file on disk is not in force. The sidecar's log says why."}

  - name: a key with 14 days left, seen by two replicas
    interval: 1m
    input_series:  # the test's clock starts at 0, and 1210200 is 14 days and 10 minutes
      - {series: 'saltgate_key_next_expiry_timestamp_seconds{tenant="acme", instance="a"}', values: 1210200x20}
      - {series: 'saltgate_key_next_expiry_timestamp_seconds{tenant="acme", instance="b"}', values: 1210200x20}
      - {series: 'saltgate_key_next_expiry_timestamp_seconds{tenant="globex", instance="a"}', values: 9000000x20}
    alert_rule_test:
      - {alertname: SaltgateKeyExpiresSoon, eval_time: 9m, exp_alerts: []}
      - alertname: SaltgateKeyExpiresSoon
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, tenant: acme}
            exp_annotations: {summary: "A key of tenant acme expires within 14 days. Give it a new one with saltgate keys add, then revoke the old one."}

  - name: a first and a later fault, but no client's mistake
    interval: 1m
    input_series:
      - {series: 'saltgate_refusals_total{reason="fault"}', values: _x5 1x20 2x20}
      - {series: 'saltgate_refusals_total{reason="model_not_found"}', values: 0+5x45}
    alert_rule_test:
      - {alertname: SaltgateFaults, eval_time: 4m, exp_alerts: []}
      - {alertname: SaltgateFaults, eval_time: 20m, exp_alerts: []}
      - {alertname: SaltgateFaults, eval_time: 40m, exp_alerts: []}
      - alertname: SaltgateFaults
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, reason: fault}
            exp_annotations: {summary: "Requests are refused for a fault in saltgate or its listener. Read the sidecar's log, and run saltgate check."}
      - alertname: SaltgateFaults
        eval_time: 27m
        exp_alerts:
          - exp_labels: {severity: critical, reason: fault}
            exp_annotations: {summary: "Requests are refused for a fault in saltgate or its listener. Read the sidecar's log, and run saltgate check."}

  - name: a replaced worker
    interval: 1m
    input_series:
      - {series: 'saltgate_workers_replaced_total', values: 0x4 1x25}
    alert_rule_test:
      - {alertname: SaltgateWorkersReplaced, eval_time: 4m, exp_alerts: []}
      - {alertname: SaltgateWorkersReplaced, eval_time: 25m, exp_alerts: []}
      - alertname: SaltgateWorkersReplaced
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "A worker died or hung, and was replaced. Read the sidecar's log, and check its memory limit."}

  - name: dropped log lines
    interval: 1m
    input_series:
      - {series: 'saltgate_log_lines_dropped_total', values: 0x4 30x25}
    alert_rule_test:
      - {alertname: SaltgateLogLinesDropped, eval_time: 4m, exp_alerts: []}
      - {alertname: SaltgateLogLinesDropped, eval_time: 20m, exp_alerts: []}
      - alertname: SaltgateLogLinesDropped
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "The sidecar's log has gaps. Check whatever reads its standard error."}

  - name: usage over two gateways and two models, and an idle tenant
    interval: 1m
    input_series:
      - {series: 'envoy_saltgate_prompt_tokens_total{tenant="acme", model="m", instance="a"}', values: 0+600x10}
      - {series: 'envoy_saltgate_prompt_tokens_total{tenant="acme", model="m", instance="b"}', values: 0+600x10}
      - {series: 'envoy_saltgate_prompt_tokens_total{tenant="acme", model="n", instance="a"}', values: 0+1200x10}
      - {series: 'envoy_saltgate_prompt_tokens_total{tenant="idle", model="m", instance="a"}', values: 7x10}
      - {series: 'envoy_saltgate_cached_tokens_total{tenant="acme", model="m", instance="a"}', values: 0+600x10}
      - {series: 'envoy_saltgate_cached_tokens_total{tenant="idle", model="m", instance="a"}', values: 0x10}
      - {series: 'envoy_saltgate_completion_tokens_total{tenant="acme", model="m", instance="a"}', values: 0+120x10}
      - {series: 'envoy_saltgate_replies_total{tenant="acme", model="m", instance="a"}', values: 0+120x10}
      - {series: 'envoy_saltgate_replies_without_usage_total{tenant="acme", model="m", instance="a"}', values: 0+60x10}
    promql_expr_test:
      - expr: tenant_model:saltgate_prompt_tokens:rate5m
        eval_time: 10m
        exp_samples:
          - {labels: 'tenant_model:saltgate_prompt_tokens:rate5m{tenant="acme", model="m"}', value: 20}
          - {labels: 'tenant_model:saltgate_prompt_tokens:rate5m{tenant="acme", model="n"}', value: 20}
          - {labels: 'tenant_model:saltgate_prompt_tokens:rate5m{tenant="idle", model="m"}', value: 0}
      - expr: tenant_model:saltgate_completion_tokens:rate5m
        eval_time: 10m
        exp_samples:
          - {labels: 'tenant_model:saltgate_completion_tokens:rate5m{tenant="acme", model="m"}', value: 2}
      - expr: tenant:saltgate_cache_hits:ratio_rate5m
        eval_time: 10m
        exp_samples:
          - {labels: 'tenant:saltgate_cache_hits:ratio_rate5m{tenant="acme"}', value: 0.25}
      - expr: tenant:saltgate_replies_without_usage:ratio_rate5m
        eval_time: 10m
        exp_samples:
          - {labels: 'tenant:saltgate_replies_without_usage:ratio_rate5m{tenant="acme"}', value: 0.5}

  - name: two releases of the chart, each with its secret, and a third whose replicas differ
    interval: 1m
    input_series:
      - {series: 'saltgate_secret_info{deployment="llm/eu", job="llm/eu-saltgate", instance="a", fingerprint="1"}', values: 1x10}
      - {series: 'saltgate_secret_info{deployment="llm/eu", job="llm/eu-saltgate", instance="b", fingerprint="1"}', values: 1x10}
      - {series: 'saltgate_secret_info{deployment="llm/us", job="llm/us-saltgate", instance="c", fingerprint="2"}', values: 1x10}
      - {series: 'saltgate_secret_info{deployment="llm/split", job="llm/split-saltgate", instance="d", fingerprint="3"}', values: 1x10}
      - {series: 'saltgate_secret_info{deployment="llm/split", job="llm/split-saltgate", instance="e", fingerprint="4"}', values: 1x10}
    alert_rule_test:
      - alertname: SaltgateSecretsDiffer
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, deployment: llm/split}
            exp_annotations: {summary: "Replicas have different secrets, so tenants lose cache hits. Give them all the same one."}

  - name: deployments that share a job, and one whose replicas differ across two jobs
    interval: 1m
    input_series:
      - {series: 'saltgate_secret_info{deployment="eu", job="saltgate", instance="a", fingerprint="1"}', values: 1x10}
      - {series: 'saltgate_secret_info{deployment="us", job="saltgate", instance="b", fingerprint="2"}', values: 1x10}
      - {series: 'saltgate_secret_info{deployment="split", job="saltgate", instance="c", fingerprint="3"}', values: 1x10}
      - {series: 'saltgate_secret_info{deployment="split", job="canary", instance="d", fingerprint="4"}', values: 1x10}
    alert_rule_test:
      - alertname: SaltgateSecretsDiffer
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, deployment: split}
            exp_annotations: {summary: "Replicas have different secrets, so tenants lose cache hits. Give them all the same one."}

  - name: without the label, each job is a deployment
    interval: 1m
    input_series:
      - {series: 'saltgate_secret_info{job="eu", instance="a", fingerprint="1"}', values: 1x10}
      - {series: 'saltgate_secret_info{job="us", instance="b", fingerprint="2"}', values: 1x10}
      - {series: 'saltgate_secret_info{job="split", instance="c", fingerprint="3"}', values: 1x10}
      - {series: 'saltgate_secret_info{job="split", instance="d", fingerprint="4"}', values: 1x10}
    alert_rule_test:
      - alertname: SaltgateSecretsDiffer
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: split}
            exp_annotations: {summary: "Replicas have different secrets, so tenants lose cache hits. Give them all the same one."}

  - name: tenants of one name in two deployments that share their jobs
    interval: 1m
    input_series:
      - {series: 'envoy_saltgate_prompt_tokens_total{deployment="eu", job="envoy", tenant="acme", model="m"}', values: 0+600x10}
      - {series: 'envoy_saltgate_prompt_tokens_total{deployment="us", job="envoy", tenant="acme", model="m"}', values: 0+1200x10}
      - {series: 'envoy_saltgate_cached_tokens_total{deployment="eu", job="envoy", tenant="acme", model="m"}', values: 0+300x10}
      - {series: 'envoy_saltgate_cached_tokens_total{deployment="us", job="envoy", tenant="acme", model="m"}', values: 0+120x10}
      - {series: 'envoy_saltgate_completion_tokens_total{deployment="eu", job="envoy", tenant="acme", model="m"}', values: 0+60x10}
      - {series: 'envoy_saltgate_completion_tokens_total{deployment="us", job="envoy", tenant="acme", model="m"}', values: 0+180x10}
      - {series: 'envoy_saltgate_replies_total{deployment="eu", job="envoy", tenant="acme", model="m"}', values: 0+120x10}
      - {series: 'envoy_saltgate_replies_total{deployment="us", job="envoy", tenant="acme", model="m"}', values: 0+240x10}
      - {series: 'envoy_saltgate_replies_without_usage_total{deployment="eu", job="envoy", tenant="acme", model="m"}', values: 0+60x10}
      - {series: 'envoy_saltgate_replies_without_usage_total{deployment="us", job="envoy", tenant="acme", model="m"}', values: 0+60x10}
      - {series: 'saltgate_key_next_expiry_timestamp_seconds{deployment="eu", job="sidecar", tenant="acme"}', values: 1000x10}
      - {series: 'saltgate_key_next_expiry_timestamp_seconds{deployment="us", job="sidecar", tenant="acme"}', values: 9000000x10}
    alert_rule_test:
      - alertname: SaltgateKeyExpiresSoon
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, deployment: eu, job: sidecar, tenant: acme}
            exp_annotations: {summary: "A key of tenant acme expires within 14 days. Give it a new one with saltgate keys add, then revoke the old one."}
    promql_expr_test:
      - expr: tenant_model:saltgate_prompt_tokens:rate5m
        eval_time: 10m
        exp_samples:
          - {labels: 'tenant_model:saltgate_prompt_tokens:rate5m{deployment="eu", job="envoy", tenant="acme", model="m"}', value: 10}
          - {labels: 'tenant_model:saltgate_prompt_tokens:rate5m{deployment="us", job="envoy", tenant="acme", model="m"}', value: 20}
      - expr: tenant_model:saltgate_cached_tokens:rate5m
        eval_time: 10m
        exp_samples:
          - {labels: 'tenant_model:saltgate_cached_tokens:rate5m{deployment="eu", job="envoy", tenant="acme", model="m"}', value: 5}
          - {labels: 'tenant_model:saltgate_cached_tokens:rate5m{deployment="us", job="envoy", tenant="acme", model="m"}', value: 2}
      - expr: tenant_model:saltgate_completion_tokens:rate5m
        eval_time: 10m
        exp_samples:
          - {labels: 'tenant_model:saltgate_completion_tokens:rate5m{deployment="eu", job="envoy", tenant="acme", model="m"}', value: 1}
          - {labels: 'tenant_model:saltgate_completion_tokens:rate5m{deployment="us", job="envoy", tenant="acme", model="m"}', value: 3}
      - expr: tenant:saltgate_cache_hits:ratio_rate5m
        eval_time: 10m
        exp_samples:
          - {labels: 'tenant:saltgate_cache_hits:ratio_rate5m{deployment="eu", job="envoy", tenant="acme"}', value: 0.5}
          - {labels: 'tenant:saltgate_cache_hits:ratio_rate5m{deployment="us", job="envoy", tenant="acme"}', value: 0.1}
      - expr: tenant:saltgate_replies_without_usage:ratio_rate5m
        eval_time: 10m
        exp_samples:
          - {labels: 'tenant:saltgate_replies_without_usage:ratio_rate5m{deployment="eu", job="envoy", tenant="acme"}', value: 0.5}
          - {labels: 'tenant:saltgate_replies_without_usage:ratio_rate5m{deployment="us", job="envoy", tenant="acme"}', value: 0.25}

  - name: tenants of one name in two jobs without the label
    interval: 1m
    input_series:
      - {series: 'envoy_saltgate_prompt_tokens_total{job="eu", tenant="acme", model="m"}', values: 0+600x10}
      - {series: 'envoy_saltgate_prompt_tokens_total{job="us", tenant="acme", model="m"}', values: 0+1200x10}
      - {series: 'envoy_saltgate_cached_tokens_total{job="eu", tenant="acme", model="m"}', values: 0+300x10}
      - {series: 'envoy_saltgate_cached_tokens_total{job="us", tenant="acme", model="m"}', values: 0+120x10}
      - {series: 'envoy_saltgate_completion_tokens_total{job="eu", tenant="acme", model="m"}', values: 0+60x10}
      - {series: 'envoy_saltgate_completion_tokens_total{job="us", tenant="acme", model="m"}', values: 0+180x10}
      - {series: 'envoy_saltgate_replies_total{job="eu", tenant="acme", model="m"}', values: 0+120x10}
      - {series: 'envoy_saltgate_replies_total{job="us", tenant="acme", model="m"}', values: 0+240x10}
      - {series: 'envoy_saltgate_replies_without_usage_total{job="eu", tenant="acme", model="m"}', values: 0+60x10}
      - {series: 'envoy_saltgate_replies_without_usage_total{job="us", tenant="acme", model="m"}', values: 0+60x10}
      - {series: 'saltgate_key_next_expiry_timestamp_seconds{job="eu", tenant="acme"}', values: 1000x10}
      - {series: 'saltgate_key_next_expiry_timestamp_seconds{job="us", tenant="acme"}', values: 9000000x10}
    alert_rule_test:
      - alertname: SaltgateKeyExpiresSoon
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: eu, tenant: acme}
            exp_annotations: {summary: "A key of tenant acme expires within 14 days. Give it a new one with saltgate keys add, then revoke the old one."}
    promql_expr_test:
      - expr: tenant_model:saltgate_prompt_tokens:rate5m
        eval_time: 10m
        exp_samples:
          - {labels: 'tenant_model:saltgate_prompt_tokens:rate5m{job="eu", tenant="acme", model="m"}', value: 10}
          - {labels: 'tenant_model:saltgate_prompt_tokens:rate5m{job="us", tenant="acme", model="m"}', value: 20}
      - expr: tenant_model:saltgate_cached_tokens:rate5m
        eval_time: 10m
        exp_samples:
          - {labels: 'tenant_model:saltgate_cached_tokens:rate5m{job="eu", tenant="acme", model="m"}', value: 5}
          - {labels: 'tenant_model:saltgate_cached_tokens:rate5m{job="us", tenant="acme", model="m"}', value: 2}
      - expr: tenant_model:saltgate_completion_tokens:rate5m
        eval_time: 10m
        exp_samples:
          - {labels: 'tenant_model:saltgate_completion_tokens:rate5m{job="eu", tenant="acme", model="m"}', value: 1}
          - {labels: 'tenant_model:saltgate_completion_tokens:rate5m{job="us", tenant="acme", model="m"}', value: 3}
      - expr: tenant:saltgate_cache_hits:ratio_rate5m
        eval_time: 10m
        exp_samples:
          - {labels: 'tenant:saltgate_cache_hits:ratio_rate5m{job="eu", tenant="acme"}', value: 0.5}
          - {labels: 'tenant:saltgate_cache_hits:ratio_rate5m{job="us", tenant="acme"}', value: 0.1}
      - expr: tenant:saltgate_replies_without_usage:ratio_rate5m
        eval_time: 10m
        exp_samples:
          - {labels: 'tenant:saltgate_replies_without_usage:ratio_rate5m{job="eu", tenant="acme"}', value: 0.5}
          - {labels: 'tenant:saltgate_replies_without_usage:ratio_rate5m{job="us", tenant="acme"}', value: 0.25}
