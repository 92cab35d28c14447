# docs/kubernetes.md has the steps. Only image.repository and vllm.matchLabels are required.
# A value that is commented out has a default that depends on others.

image:  # your build of the Dockerfile
  repository: ""
  tag: ""  # the default is the chart's version
  pullPolicy: IfNotPresent

vllm:  # your vLLM pods, which must be in this release's namespace
  matchLabels: {}
  port: 8000
  tls: false  # whether they serve HTTPS
  ca: ""  # their CA: PEM text, or the path of a file in extraVolumeMounts. The default is the system's CAs
  serverName: ""  # the name in their certificate. The default is that of our Service for them, such as saltgate-vllm

# Further models on pods of their own. Every other model goes to the pods above. A pool takes vllm's port unless it has one.
# - {name: large, models: [llama-70b], matchLabels: {app: llama-70b}, port: 8000, tls: false, ca: "", serverName: ""}
pools: []

settings:  # saltgate's settings, without the prefix: see docs/reference.md
  deployment: prod
  scope: tenant
  open: models

# The chart never makes or changes these.
secretName: saltgate  # a Secret with the keys secret and tenants.yaml, and vllm-api-key if vLLM has one
tenantsConfigMapName: ""  # a ConfigMap with the key tenants.yaml, which is then read in place of the Secret's
tlsSecretName: saltgate-tls

# apiKeys: true  # the default is true without jwt, and false with it
# jwt:  # one issuer of tokens, or a list: see docs/identity.md
#   - issuer: https://idp.example.com
#     audiences: [llm]
#     jwksUri: https://idp.example.com/keys  # or jwks, with the keys themselves as JSON
#     ca: ""  # the CA of jwksUri, in the same forms as vllm.ca
#     tenantClaim: org  # a name, or a list of names that leads to a nested claim. Or tenant, to fix this issuer's tenant
#     userClaim: sub

httpRoute:  # with parentRefs, an HTTPRoute leads from those Gateways to our Envoy
  parentRefs: []  # such as [{name: public, namespace: gateways}]
  hostnames: []
  backendTLS: {}  # with tls: true, how the Gateway checks our certificate: the `validation` of a BackendTLSPolicy
# tls: true  # whether our Envoy serves HTTPS. The default is false with httpRoute
# trustedProxies: 0  # the proxies in front, whose x-forwarded-for gives the log its client. 1 with httpRoute or without tls

rateLimit:  # shields each pod's sidecar from one credential's flood. For a quota, give a tenant a rate
  burst: 6000
  perSecond: 200

picker:  # with a host, this endpoint picker chooses among the pods under `vllm`, after saltgate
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
  monitoringLabels: {}  # the pods there that may reach vLLM. The default is Prometheus's, by app.kubernetes.io/name

service:
  type: ClusterIP
  # port: 443  # 80 without tls
  annotations: {}
ipv6: false  # listen on IPv6 too, as pods that have no IPv4 address must

replicaCount: 2
autoscaling:
  enabled: false
  maxReplicas: 10
  targetCPUUtilization: 80
podDisruptionBudget:
  enabled: true
drainSeconds: 600  # the pods' terminationGracePeriodSeconds: how long one that stops may take to finish its generations

sidecar:
  workers: 1
  extraArgs: []  # for `saltgate serve`, such as --metrics-by-tenant
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 1536Mi}
envoy:
  image: envoyproxy/envoy:v1.40.2
  concurrency: 2
  extraArgs: []
  resources:  # Envoy's heap limit of 1 GiB is two thirds of this memory
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 1536Mi}

podSecurityContext:  # on OpenShift, which assigns the ids, set these three to null
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
extraVolumes: []
extraVolumeMounts: []  # for Envoy and the sidecar alike
imagePullSecrets: []
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []  # the default spreads the pods over nodes
priorityClassName: ""
podAnnotations: {}
podLabels: {}
extraObjects: []
