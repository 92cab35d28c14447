# Tokens are counted by tenant and model. It needs Envoy 1.40. See "Usage" in docs/fleet.md.
# Prometheus scrapes http://127.0.0.1:9902/stats/prometheus, which shows every tenant's name and use.

# The blocks are those of `saltgate up --usage`. Each becomes an item of a list.
- before: "- name: envoy.filters.http.ext_proc"
  from: &blocks extproc/local/usage.yaml
  copy: "filter:"
  substitute: {"filter:\n  name": "- name"}
- after: "- name: envoy.access_loggers.stdout"
  from: *blocks
  copy: "logger:"
  substitute: {"logger:\n  name": "- name"}
- after: "- name: https"
  from: *blocks
  copy: "listener:"
  substitute: {"listener:\n  name": "- name"}
  changes:
    - before: "enable_reuse_port:"
      text: |
        address:
          socket_address: {address: 127.0.0.1, port_value: 9902}
- after: "clusters: > - name: vllm"
  from: *blocks
  copy: "cluster:"
  substitute: {"cluster:\n  name": "- name"}
  changes:
    - replace: "load_assignment:"
      text: |
        load_assignment:
          cluster_name: envoy_admin
          endpoints:
            - lb_endpoints:  # the address under `admin`
                - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 9901}}}
