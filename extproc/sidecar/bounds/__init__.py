"""Bounds what one tenant can cost the others in the sidecar.

A request passes these in order:

1. rates.py holds its tenant to its `rate`.
2. uploads.py lets its body in when there is memory for it.
3. scheduler.py runs the rules on the body, on the event loop or in a helper process.

The last two share what is scarce through the fair queue in queue.py.
"""
