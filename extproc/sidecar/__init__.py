"""The ext_proc service around the rules in extproc.isolation."""
