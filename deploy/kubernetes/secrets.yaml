# Empty on purpose: no pod starts until you add `secret` and `tenants.yaml`. Applying this again leaves them in place.
apiVersion: v1
kind: Secret
metadata:
  name: saltgate
