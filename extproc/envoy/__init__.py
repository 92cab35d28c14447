"""One model of Envoy's config, for `check`, `patch` and `render`.

    file ─▶ config.py ─▶ model/ ─▶ survey.py ─▶ requirements/ ─▶ findings ─▶ check.py lists them
    gateway.yaml ─▶ gateway/ ─┘                                      └─────▶ patch.py applies their fixes

config.py finds the configs in a file, and model/ gives typed views of their data. A survey lists each *path*, which is
a way from a listener through a route to a cluster, with the filters that run on it. The requirements judge those paths.
"""
