apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: saltgate
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: saltgate}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 80}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: saltgate
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow  # while vLLM is down no pod is ready, and that must not block a node's drain
  selector:
    matchLabels: {app.kubernetes.io/name: saltgate}
