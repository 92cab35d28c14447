{{- if eq .Values.mode "standalone" }}
{{- $selector := include "saltgate.selector" . | fromYaml }}
{{- $files := dict "envoy.yaml" (include "saltgate.envoyConfig" .) }}
{{- range list "certificate.yaml" "run-envoy.sh" }}{{ $_ := set $files . ($.Files.Get (print "files/" .)) }}{{ end }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{ include "saltgate.metadata" (list . "-envoy" dict) }}
data: {{- toYaml $files | nindent 2 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{ include "saltgate.metadata" (list . "" dict) }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicaCount }}
  {{- end }}
  selector: {matchLabels: {{ toJson $selector }}}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {{ merge dict $selector .Values.podLabels | toJson }}
      annotations: {{ merge (dict "checksum/envoy" (toJson $files | sha256sum)) .Values.podAnnotations | toJson }}
    spec:
      # On the way down, the pod leaves the Service during preStop, Envoy finishes its generations, and the sidecar stops last.
      terminationGracePeriodSeconds: {{ .Values.drainSeconds }}
      automountServiceAccountToken: false
      enableServiceLinks: false  # they would set SALTGATE_PORT
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      {{- range $name, $value := pick .Values "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" "topologySpreadConstraints" }}
      {{- if $value }}
      {{ $name }}: {{ toJson $value }}
      {{- end }}
      {{- end }}
      {{- if not .Values.topologySpreadConstraints }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {{ toJson $selector }}}
      {{- end }}
      initContainers:
        - {{ include "saltgate.container" (list . 10001 list) | indent 10 | trim }}
      containers:
        - name: envoy
          image: {{ quote .Values.envoy.image }}
          command: [bash, /etc/envoy/run-envoy.sh, --concurrency, {{ quote .Values.envoy.concurrency }}]
          env:
            - {{ include "saltgate.vllmKey" . | fromYaml | toJson }}  # for its checks of the replicas
          ports:
            - {name: https, containerPort: 8443}
            {{- if .Values.usage.enabled }}
            - {name: usage, containerPort: 9902}
            {{- end }}
          readinessProbe:  # not /healthz: while vLLM is down, clients should get Envoy's JSON error
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 2
          livenessProbe:  # not /readyz: restarting Envoy doesn't mend the sidecar
            tcpSocket: {port: https}
            initialDelaySeconds: 60  # Envoy listens only after its first check of each replica
          lifecycle:
            preStop:
              exec: {command: [sleep, "10"]}
          resources: {{ toJson .Values.envoy.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: envoy, mountPath: /etc/envoy, readOnly: true}
            - {name: tls, mountPath: /etc/saltgate/tls, readOnly: true}  # no subPath, or renewals would not arrive
            - {name: saltgate-socket, mountPath: /run/saltgate, readOnly: true}
      volumes:
        {{- include "saltgate.volumes" . | nindent 8 }}
        - {name: tls, secret: {secretName: {{ quote .Values.tlsSecretName }}, defaultMode: 0440}}
        - {name: envoy, configMap: {name: {{ include "saltgate.name" . }}-envoy}}
---
apiVersion: v1
kind: Service
metadata: {{ include "saltgate.metadata" (list . "" (pick .Values.service "annotations")) }}
spec:
  type: {{ .Values.service.type }}
  selector: {{ toJson $selector }}
  ports: [{name: https, port: {{ .Values.service.port }}, targetPort: https}]
{{- end }}
