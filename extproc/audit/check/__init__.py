"""`saltgate check`: finds the Envoy set-ups that break the promise. rules.py lists them."""
