"""Measurements. docs/measurements.md says how to run each, and holds the results."""
