# Pods of the operator's that run neighbours.py. The tests fill in the variables.
apiVersion: apps/v1
kind: Deployment
metadata: {name: $name}
spec:
  replicas: $replicas
  selector: {matchLabels: {app: $name}}
  template:
    metadata: {labels: {app: $name}}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 35
      securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: server
          image: $image
          command: [python3, /neighbours/neighbours.py]
          args: $arguments
          env: [{name: VLLM_API_KEY, value: $key}]
          readinessProbe: {tcpSocket: {port: 8000}, periodSeconds: 2}
          lifecycle:  # the time for DNS to drop the pod, and for its last stream
            preStop: {exec: {command: [sleep, "25"]}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: files, mountPath: /neighbours}]
      volumes: [{name: files, secret: {secretName: neighbours}}]
