"""What `saltgate check` reports, how an operator accepts a finding, and the rules on vLLM's command.

The rules on Envoy's config are in envoy/requirements/, because `patch` and `render` need them too.
"""
