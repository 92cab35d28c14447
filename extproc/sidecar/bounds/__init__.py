"""What one tenant can cost the others. queue.py is the one mechanism, and the rest say what waits in it."""
