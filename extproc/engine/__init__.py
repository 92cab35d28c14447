"""What `check` makes of the command that starts vLLM."""
