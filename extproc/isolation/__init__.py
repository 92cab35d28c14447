"""What a request means and what becomes of it: no gRPC, no I/O, no cost. Start at admission.py, then rules.py."""
