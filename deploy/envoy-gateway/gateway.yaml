# What the whole Gateway gets: the sidecar in its pods, and room for long prompts. docs/control-planes.md has the steps.
# If your Gateway already has an EnvoyProxy or a ClientTrafficPolicy, merge these into them: only one of each applies.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyProxy
metadata: {name: saltgate, namespace: llm}
spec:
  provider:
    type: Kubernetes
    kubernetes:
      envoyDeployment:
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
              # EDIT: saltgate's settings. An EnvoyExtensionPolicy has no place for them.
              - --deployment=prod
              - --tenant=api-key
              - --scope=tenant
              - --open=models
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
              runAsGroup: 65532  # Envoy's group, which the socket's mode lets in
              allowPrivilegeEscalation: false
              readOnlyRootFilesystem: true
              capabilities: {drop: [ALL]}
              seccompProfile: {type: RuntimeDefault}
            volumeMounts:
              - {name: saltgate-state, mountPath: /etc/saltgate/state, readOnly: true}
              - {name: saltgate-socket, mountPath: /run/saltgate}
              - {name: saltgate-tmp, mountPath: /tmp}
        container:
          volumeMounts:
            - {name: saltgate-socket, mountPath: /run/saltgate, readOnly: true}
        pod:
          volumes:
            - name: saltgate-state  # only the sidecar mounts it
              secret:
                secretName: saltgate
                items: [{key: secret, path: secret}, {key: tenants.yaml, path: tenants.yaml}]
            - {name: saltgate-socket, emptyDir: {}}
            - {name: saltgate-tmp, emptyDir: {}}
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: ClientTrafficPolicy
metadata: {name: saltgate, namespace: llm}
spec:
  targetRefs: [{group: gateway.networking.k8s.io, kind: Gateway, name: gateway}]  # EDIT: your Gateway
  connection:
    bufferLimit: 32Mi  # the largest body on HTTP/1.1; the default of 32 KiB refuses long prompts
  http2:  # the same on HTTP/2, with a margin so that clients can read saltgate's 413
    initialStreamWindowSize: 40Mi
    initialConnectionWindowSize: 40Mi
