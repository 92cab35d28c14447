# Values for Istio's `gateway` chart that put the sidecar into the gateway's pods.
# Helm replaces lists, so add to these any init containers, volumes and mounts that you already have.
podAnnotations:
  # Istio would send the sidecar's probes through the proxy's container, which waits for the first of them to pass.
  sidecar.istio.io/rewriteAppHTTPProbers: "false"
initContainers:
  - name: saltgate
    image: registry.example.com/saltgate:0.2.0  # EDIT: your build of the Dockerfile
    restartPolicy: Always  # a native sidecar starts before Envoy, and stops after it
    args:
      - serve
      - --listen=unix:/run/saltgate/sidecar.sock
      - --socket-mode=660
      - --secret-file=/etc/saltgate/state/secret
      - --tenants=/etc/saltgate/state/tenants.yaml
    env:
      - {name: SALTGATE_UPSTREAM, value: "http://vllm.llm.svc.cluster.local:8000"}  # EDIT: vLLM's Service
      - name: VLLM_API_KEY
        valueFrom:
          secretKeyRef: {name: saltgate, key: vllm-api-key, optional: true}
    ports: [{name: saltgate, containerPort: 9464}]
    startupProbe:
      httpGet: {path: /healthz, port: 9464}
      periodSeconds: 1
      timeoutSeconds: 3
      failureThreshold: 60
    livenessProbe:
      httpGet: {path: /healthz, port: 9464}
      timeoutSeconds: 3
    resources:
      requests: {cpu: 500m, memory: 256Mi}
      limits: {memory: 1536Mi}
    securityContext:
      runAsNonRoot: true
      runAsUser: 10001
      runAsGroup: 1337  # Envoy's group, which the socket's mode lets in
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
      seccompProfile: {type: RuntimeDefault}
    volumeMounts:
      - {name: saltgate-state, mountPath: /etc/saltgate/state, readOnly: true}
      - {name: saltgate-socket, mountPath: /run/saltgate}
      - {name: saltgate-tmp, mountPath: /tmp}
volumeMounts:
  - {name: saltgate-socket, mountPath: /run/saltgate, readOnly: true}
volumes:
  - name: saltgate-state  # only the sidecar mounts it
    secret:
      secretName: saltgate
      items: [{key: secret, path: secret}, {key: tenants.yaml, path: tenants.yaml}]
  - {name: saltgate-socket, emptyDir: {}}
  - {name: saltgate-tmp, emptyDir: {}}
