"""`saltgate check`: whether an Envoy config is shown to keep the promise. run.py applies the rules."""
