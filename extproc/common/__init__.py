"""Small values and helpers that several packages need. None of them knows about Envoy's config or the sidecar."""
