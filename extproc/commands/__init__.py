"""The commands of cli.py: flags and wiring only. Each imports what it needs when it runs."""
