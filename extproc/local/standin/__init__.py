"""A stand-in for vLLM, for demos and quick tests. It has no model, only a model of vLLM's caches."""
