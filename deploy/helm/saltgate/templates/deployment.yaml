{{- $selector := include "saltgate.selector" . | fromYaml }}
{{- $files := include "saltgate.files" . }}
{{- $scheme := include "saltgate.scheme" . }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{ include "saltgate.metadata" (list . "-gateway" dict) }}
data: {{- fromJson $files | toYaml | nindent 2 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{ include "saltgate.metadata" (list . "" dict) }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicaCount }}
  {{- end }}
  selector: {matchLabels: {{ toJson $selector }}}
  strategy:  # an old pod goes only when a new one is ready, so values that don't work stall the rollout
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {{ merge dict $selector .Values.podLabels | toJson }}
      annotations: {{ merge (dict "checksum/gateway" (sha256sum $files)) .Values.podAnnotations | toJson }}
    spec:
      # On the way down, the pod leaves the Service during preStop, Envoy finishes its generations, and the sidecar stops last.
      terminationGracePeriodSeconds: {{ .Values.drainSeconds }}
      automountServiceAccountToken: false
      enableServiceLinks: false  # they would set SALTGATE_PORT
      securityContext: {{ include "saltgate.podSecurityContext" . }}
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
        # The pod keeps a copy of the files, so that a container which restarts later is not handed the next release's.
        - name: render
          image: {{ include "saltgate.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command:
            - sh
            - -ec
            - |
              cp -f /etc/saltgate/gateway/* /etc/envoy
              saltgate check /etc/envoy/gateway.yaml{{ include "saltgate.accepted" . }}
              saltgate render /etc/envoy/gateway.yaml --output /etc/envoy
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{ toJson .Values.sidecar.resources }}
          securityContext: {{ include "saltgate.containerSecurityContext" . }}
          volumeMounts:
            - {name: gateway, mountPath: /etc/saltgate/gateway, readOnly: true}
            - {name: rendered, mountPath: /etc/envoy}
        - name: saltgate
          image: {{ include "saltgate.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          restartPolicy: Always  # a native sidecar starts before Envoy, and stops after it
          args:
            - serve
            - --config=/etc/envoy/gateway.yaml
            - --socket-mode=660
            - --secret-file=/etc/saltgate/state/secret
            - --tenants=/etc/saltgate/state/tenants.yaml
            - --admin={{ include "saltgate.anyAddress" . }}:9464
            {{- range .Values.sidecar.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {{ include "saltgate.vllmKey" . }}
          ports: [{name: saltgate, containerPort: 9464}]
          startupProbe:
            httpGet: {path: /healthz, port: 9464}
            periodSeconds: 1
            timeoutSeconds: 3
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: 9464}
            timeoutSeconds: 3
          resources: {{ toJson .Values.sidecar.resources }}
          securityContext: {{ include "saltgate.containerSecurityContext" . }}
          volumeMounts:
            - {name: rendered, mountPath: /etc/envoy, readOnly: true}
            - {name: state, mountPath: /etc/saltgate/state, readOnly: true}  # no subPath, or changes would not arrive
            - {name: saltgate-socket, mountPath: /run/saltgate}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      containers:
        - name: envoy
          image: {{ quote .Values.envoy.image }}
          command: [bash, /etc/envoy/run-envoy.sh, --concurrency, {{ quote .Values.envoy.concurrency }}]
          {{- with .Values.envoy.extraArgs }}
          args: {{ toJson . }}
          {{- end }}
          env:
            - {{ include "saltgate.vllmKey" . }}  # for its checks of the replicas
          ports:
            - {name: {{ $scheme }}, containerPort: 8443}
            {{- if .Values.usage.enabled }}
            - {name: usage, containerPort: 9902}
            {{- end }}
          readinessProbe:  # not /healthz: while vLLM is down, clients should get Envoy's JSON error
            httpGet: {path: /readyz, port: {{ $scheme }}, scheme: {{ upper $scheme }}}
            periodSeconds: 2
          livenessProbe:  # not /readyz: restarting Envoy doesn't fix the sidecar
            tcpSocket: {port: {{ $scheme }}}
            initialDelaySeconds: 60  # Envoy listens only after its first check of each replica
          lifecycle:
            preStop:
              exec: {command: [sleep, "10"]}
          resources: {{ toJson .Values.envoy.resources }}
          securityContext: {{ include "saltgate.containerSecurityContext" . }}
          volumeMounts:
            - {name: rendered, mountPath: /etc/envoy, readOnly: true}
            - {name: saltgate-socket, mountPath: /run/saltgate, readOnly: true}
            {{- if eq $scheme "https" }}
            - {name: tls, mountPath: /etc/saltgate/tls, readOnly: true}  # no subPath, or renewals would not arrive
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: gateway, configMap: {name: {{ include "saltgate.name" . }}-gateway}}
        - {name: rendered, emptyDir: {}}
        - {name: saltgate-socket, emptyDir: {}}
        - name: state  # only the sidecar mounts it
          projected:
            sources:
              - secret: {name: {{ quote .Values.secretName }}, items: [{key: secret, path: secret}]}
              {{- if .Values.tenantsConfigMapName }}
              - configMap: {name: {{ quote .Values.tenantsConfigMapName }}, items: [{key: tenants.yaml, path: tenants.yaml}]}
              {{- else }}
              - secret: {name: {{ quote .Values.secretName }}, items: [{key: tenants.yaml, path: tenants.yaml}]}
              {{- end }}
        {{- if eq $scheme "https" }}
        - {name: tls, secret: {secretName: {{ quote .Values.tlsSecretName }}, defaultMode: 0440}}
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{ include "saltgate.metadata" (list . "" (pick .Values.service "annotations")) }}
spec:
  type: {{ .Values.service.type }}
  selector: {{ toJson $selector }}
  ports: [{name: {{ $scheme }}, port: {{ include "saltgate.servicePort" . }}, targetPort: {{ $scheme }}}]
