# Two stand-in engines, as an operator's vLLM pods. IMAGE is filled in.
apiVersion: apps/v1
kind: Deployment
metadata: {name: engines}
spec:
  replicas: 2
  selector: {matchLabels: {app: llama}}
  template:
    metadata: {labels: {app: llama}}
    spec:
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: engine
          image: IMAGE
          args: [stand-in, --listen, "0.0.0.0:8000"]
          readinessProbe: {httpGet: {path: /health, port: 8000}, periodSeconds: 2, timeoutSeconds: 5}
          lifecycle:  # the time for DNS to drop the pod, and for its last stream
            preStop: {exec: {command: [sleep, "25"]}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
