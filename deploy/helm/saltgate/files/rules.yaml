# List this file under rule_files in prometheus.yml. saltgate_* comes from the sidecar's --admin address, and
# envoy_saltgate_* from the listener that `saltgate up --usage` and envoy/examples/usage.yaml add.
#
# No rule adds up two deployments. A deployment is the targets with one value of the label `deployment`, which the
# chart's PodMonitor and the scrape config in docs/operations.md set. Targets without it are kept apart by their job.
groups:
  - name: saltgate-alerts
    rules:
      - alert: SaltgateSecretsDiffer
        expr: >-
          count by (deployment) (count by (deployment, fingerprint) (saltgate_secret_info{deployment!=""})) > 1
          or count by (job) (count by (job, fingerprint) (saltgate_secret_info{deployment=""})) > 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Replicas have different secrets, so tenants lose cache hits. Give them all the same one."}
      - alert: SaltgateTenantsStale
        expr: saltgate_tenants_stale == 1
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The tenants file on disk is not in force, so a revoked key may still work. The sidecar's log says why."}
      - alert: SaltgateSecretStale
        expr: saltgate_secret_stale == 1
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The secret file on disk is not in force. The sidecar's log says why."}
      - alert: SaltgateKeyExpiresSoon
        expr: min by (deployment, job, tenant) (saltgate_key_next_expiry_timestamp_seconds) - time() < 14 * 86400
        labels: {severity: warning}
        annotations: {summary: "A key of tenant {{ $labels.tenant }} expires within 14 days. Give it a new one with saltgate keys add, then revoke the old one."}
      - alert: SaltgateFaults
        # A reason's series starts at its first refusal, which increase() can't see. The second half finds that one.
        expr: >-
          increase(saltgate_refusals_total{reason=~"fault|wrong_mode|bad_setting"}[10m]) > 0
          or (saltgate_refusals_total{reason=~"fault|wrong_mode|bad_setting"} > 0 unless saltgate_refusals_total offset 10m)
        labels: {severity: critical}
        annotations: {summary: "Requests are refused for a fault in saltgate or its listener. Read the sidecar's log, and run saltgate check."}
      - alert: SaltgateWorkersReplaced
        expr: increase(saltgate_workers_replaced_total[15m]) > 0
        labels: {severity: warning}
        annotations: {summary: "A worker died or hung, and was replaced. Read the sidecar's log, and check its memory limit."}
      - alert: SaltgateLogLinesDropped
        expr: increase(saltgate_log_lines_dropped_total[10m]) > 0
        labels: {severity: warning}
        annotations: {summary: "The sidecar's log has gaps. Check whatever reads its standard error."}

  - name: saltgate-usage
    rules:
      - record: tenant_model:saltgate_prompt_tokens:rate5m
        expr: sum by (deployment, job, tenant, model) (rate(envoy_saltgate_prompt_tokens_total[5m]))
      - record: tenant_model:saltgate_cached_tokens:rate5m
        expr: sum by (deployment, job, tenant, model) (rate(envoy_saltgate_cached_tokens_total[5m]))
      - record: tenant_model:saltgate_completion_tokens:rate5m
        expr: sum by (deployment, job, tenant, model) (rate(envoy_saltgate_completion_tokens_total[5m]))
      - record: tenant:saltgate_cache_hits:ratio_rate5m  # an idle tenant has no value
        expr: >-
          sum by (deployment, job, tenant) (tenant_model:saltgate_cached_tokens:rate5m)
          / (sum by (deployment, job, tenant) (tenant_model:saltgate_prompt_tokens:rate5m) > 0)
      - record: tenant:saltgate_replies_without_usage:ratio_rate5m
        expr: >-
          sum by (deployment, job, tenant) (rate(envoy_saltgate_replies_without_usage_total[5m]))
          / (sum by (deployment, job, tenant) (rate(envoy_saltgate_replies_total[5m])) > 0)
