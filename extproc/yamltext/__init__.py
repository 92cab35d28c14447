"""Reads YAML and JSON with the place of each part, and edits them in place: Envoy's configs and the tenants file."""
