"""How tenants share an engine: dry.py runs on vLLM's scheduler alone, and live.py on a whole vLLM."""
