"""What one tenant can cost the others. rates.py counts requests, and the rest take turns in queue.py."""
