"""One model of Envoy's config, for `check`, `patch` and `up`.

text ─▶ config.py ─▶ model.py ─▶ survey.py ─▶ requirements/ ─▶ findings ─▶ check.py prints them
                                                    └────────▶ autofixes ────▶ patch.py, up
"""
