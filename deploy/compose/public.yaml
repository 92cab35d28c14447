# The prompts whose cache all tenants share: see docs/plugin.md. Name your own file in PUBLIC_PROMPTS.
prompts: []
