# docs/control-planes.md has the steps. values.yaml is for Helm, and so is not listed.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [filter.yaml, route.yaml, network.yaml]
