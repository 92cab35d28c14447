apiVersion: apps/v1
kind: Deployment
metadata:
  name: saltgate
spec:  # the autoscaler sets the replicas
  selector:
    matchLabels: {app.kubernetes.io/name: saltgate}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: saltgate}
    spec:
      # On the way down: the pod leaves the Service during preStop, Envoy finishes its generations, and only then is
      # the sidecar stopped, because it is a native sidecar container.
      terminationGracePeriodSeconds: 600
      automountServiceAccountToken: false
      enableServiceLinks: false  # they would set SALTGATE_PORT
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: saltgate}
      initContainers:
        - name: sidecar
          image: saltgate
          restartPolicy: Always
          args: [serve, --secret-file, /etc/saltgate/state/secret, --tenants, /etc/saltgate/state/tenants.yaml]
          env:
            - {name: SALTGATE_UPSTREAM, value: "http://vllm:8000"}
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: saltgate, key: vllm-api-key, optional: true}
          ports: [{name: metrics, containerPort: 9464}]
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            timeoutSeconds: 3
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 3
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 1536Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /etc/saltgate/state, readOnly: true}  # no subPath, or changes would not arrive
            - {name: socket, mountPath: /run/saltgate}
            - {name: tmp, mountPath: /tmp}
      containers:
        - name: envoy
          image: envoyproxy/envoy
          command: [bash, /etc/envoy/run-envoy.sh, --concurrency, "2"]
          ports: [{name: https, containerPort: 8443}]
          readinessProbe:  # not /healthz: while vLLM is down, clients should get Envoy's JSON error
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 2
          livenessProbe:  # not /readyz: restarting Envoy doesn't mend the sidecar
            tcpSocket: {port: https}
            initialDelaySeconds: 15
          lifecycle:
            preStop:
              exec: {command: [sleep, "10"]}
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 1536Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: envoy, mountPath: /etc/envoy, readOnly: true}
            - {name: tls, mountPath: /etc/saltgate/tls, readOnly: true}  # no subPath, or renewals would not arrive
            - {name: socket, mountPath: /run/saltgate, readOnly: true}
      volumes:
        - name: state
          secret:
            secretName: saltgate
            defaultMode: 0440
            items: [{key: secret, path: secret}, {key: tenants.yaml, path: tenants.yaml}]
        - name: tls
          secret: {secretName: saltgate-tls, defaultMode: 0440}
        - name: envoy
          configMap: {name: saltgate-envoy}
        - {name: socket, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: saltgate
spec:
  selector: {app.kubernetes.io/name: saltgate}
  ports: [{name: https, port: 443, targetPort: https}]
