"""The fields of Envoy's config that we read or write, under Envoy's own names. A test holds them against its schema."""
