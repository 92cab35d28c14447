# docs/kubernetes.md has the steps. Only image.repository and vllm.matchLabels are required.

mode: standalone  # our Envoy and the sidecar. envoy-gateway and istio are experimental: see docs/control-planes.md

image:  # your build of the Dockerfile
  repository: ""
  tag: ""  # the default is the chart's version
  pullPolicy: IfNotPresent

vllm:  # your vLLM pods, which must be in this release's namespace
  matchLabels: {}
  port: 8000

# Further models on pods of their own. Every other model goes to the pods above.
# - {name: large, models: [llama-70b], matchLabels: {app: llama-70b}, port: 8000}
pools: []

settings:  # saltgate's settings, without the prefix: see docs/reference.md
  deployment: prod
  scope: tenant
  open: models

# The chart never makes or changes these Secrets.
secretName: saltgate  # with the keys secret and tenants.yaml, and vllm-api-key if vLLM has one
tlsSecretName: saltgate-tls

jwt:  # with an issuer, tenants and users come from a token's claims in place of API keys
  issuer: ""
  audiences: []
  jwksUri: ""  # https://...
  jwks: ""  # or the keys themselves, as JSON
  tenantClaim: ""
  userClaim: sub

rateLimit:  # shields each pod's sidecar from one credential's flood. For a quota, give a tenant a rate
  burst: 6000
  perSecond: 200

picker:  # with a host, this endpoint picker chooses the replica, after saltgate
  host: ""
  port: 9002
  tls: true  # its certificate is not verified, since llm-d's picker signs its own
  matchLabels: {}  # its pods, which the network policy lets read vLLM's metrics

usage:
  enabled: false  # count tokens by tenant and model
podMonitor:
  enabled: false
  labels: {}
prometheusRule:
  enabled: false
  labels: {}

networkPolicy:
  enabled: true
  monitoringNamespace: monitoring  # where Prometheus runs

service:
  type: ClusterIP
  port: 443
  annotations: {}

replicaCount: 2
autoscaling:
  enabled: false
  maxReplicas: 10
  targetCPUUtilization: 80
podDisruptionBudget:
  enabled: true
drainSeconds: 600  # how long a pod that stops may take to finish its generations

sidecar:
  workers: 1
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 1536Mi}
envoy:
  image: envoyproxy/envoy:v1.40.2
  concurrency: 2
  resources:  # envoy.yaml's heap limit is two thirds of this memory
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 1536Mi}

imagePullSecrets: []
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []  # the default spreads the pods over nodes
priorityClassName: ""
podAnnotations: {}
podLabels: {}
extraObjects: []

gateway:  # your own gateway, in the modes envoy-gateway and istio
  name: ""
  hostname: ""
  podNamespace: ""  # the default is envoy-gateway-system or istio-ingress
  podLabels: {istio: ingress}  # istio only
  port: 443  # istio only: the port of the Gateway's server
  # envoy-gateway only. Our SecurityPolicy replaces the Gateway's on this route, so repeat here what that one has.
  allowedCIDRs: []  # required; for everyone, [0.0.0.0/0, "::/0"]
  securityPolicy: {}  # such as jwt, extAuth or cors
