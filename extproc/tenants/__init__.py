"""The tenants file: file.py reads it, and edits.py and keys.py change it."""
