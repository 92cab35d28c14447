"""`saltgate verify`: tests any front end for leaks, as two of its tenants. Start at audit.py."""
