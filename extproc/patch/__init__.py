"""Puts saltgate into an operator's own Envoy config."""
