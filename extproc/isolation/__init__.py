"""The rules, as pure functions: no gRPC and no I/O. Start at admission.py, then body.py."""
