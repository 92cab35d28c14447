# docs/deployment.md has the steps. The namespace must be vLLM's.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: llm
resources:
  - ../../envoy
  - gateway.yaml
  - secrets.yaml
  - scaling.yaml
  - network.yaml
images:
  - {name: saltgate, newName: registry.example.com/saltgate, newTag: 0.2.0}  # EDIT: your build of the Dockerfile
  - {name: envoyproxy/envoy, newTag: v1.40.2}
