{{- $name := include "warmturn.router" . | toJson }}
{{- $router := .Values.router }}
{{- $pod := $router.pod }}
{{- $teams := .Values.keys.teamsSecretName }}
{{- range $router.args }}
{{- with regexFind "^--(host|port|selector|peer-url|peer-selector|drain-timeout-s|tls-cert|(admin|api|metrics|worker-api)-key)\\b" . }}
{{- fail (printf "router.args may not have %s: the chart sets the router's address, selectors, drain and keys, and TLS is for an ingress" .) }}
{{- end }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "warmturn.routerLabels" . | nindent 4 }}
spec:
  replicas: {{ $router.replicas | int }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "warmturn.routerLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{ merge (include "warmturn.routerLabels" . | fromYaml) ($pod.labels | default dict) | toJson }}
      annotations: {{ $pod.annotations | default dict | toJson }}
    spec:
      serviceAccountName: {{ $name }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      terminationGracePeriodSeconds: {{ add $router.drainTimeoutSeconds 15 }}
      {{- include "warmturn.placement" $pod | nindent 6 }}
      containers:
        - name: router
          image: {{ include "warmturn.image" . | toJson }}
          command: [warmturn, route]
          args:
            - {{ print "--host=" $router.host | toJson }}
            - --port=8000
            - {{ print "--selector=" (include "warmturn.selector" (include "warmturn.workerLabels" .)) | toJson }}
            # Even one router has a peer during a rollout, which then learns its sessions.
            - {{ print "--peer-selector=" (include "warmturn.selector" (include "warmturn.routerLabels" .)) | toJson }}
            - --drain-timeout-s={{ $router.drainTimeoutSeconds | int }}
            {{- if $teams }}
            - --teams=/etc/warmturn/teams.toml
            {{- end }}
            {{- range .Values.models }}
            - {{ print "--expect-model=" .servedName | replace "$" "$$" | toJson }}
            {{- end }}
            {{- range $router.modelAliases }}
            - {{ printf "--model-alias=%s=%s" .pattern .model | replace "$" "$$" | toJson }}
            {{- end }}
            {{- concat (include "warmturn.routing" . | fromJsonArray) $router.args | include "warmturn.items" | indent 12 }}
          env:
            {{- include "warmturn.keyVariable" (list . "WARMTURN_API_KEY" "api-key") | nindent 12 }}
            {{- include "warmturn.keyVariable" (list . "WARMTURN_ADMIN_KEY" "admin-key") | nindent 12 }}
            {{- include "warmturn.keyVariable" (list . "WARMTURN_METRICS_KEY" "metrics-key") | nindent 12 }}
            {{- include "warmturn.keyVariable" (list . "WARMTURN_WORKER_API_KEY" "worker-api-key") | nindent 12 }}
            {{- include "warmturn.variables" $pod.env | indent 12 }}
          envFrom: {{ $pod.envFrom | default list | toJson }}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe: {httpGet: {path: /livez, port: http}, periodSeconds: 1, failureThreshold: 120}
          livenessProbe: {httpGet: {path: /livez, port: http}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /readyz, port: http}, periodSeconds: 2, timeoutSeconds: 5}
          lifecycle:
            # The Service sends new connections for a moment yet, and after SIGTERM they would be refused.
            preStop: {exec: {command: [sleep, "5"]}}
          resources: {{ $pod.resources | default dict | toJson }}
          securityContext: {{ $pod.securityContext | default dict | toJson }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if $teams }}
            - {name: teams, mountPath: /etc/warmturn, readOnly: true}
            {{- end }}
            {{- include "warmturn.items" $pod.volumeMounts | indent 12 }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- if $teams }}
        - {name: teams, secret: {secretName: {{ toJson $teams }}}}
        {{- end }}
        {{- include "warmturn.items" $pod.volumes | indent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "warmturn.routerLabels" . | nindent 4 }}
  annotations: {{ toJson $router.service.annotations }}
spec:
  type: {{ $router.service.type }}
  selector: {{- include "warmturn.routerLabels" . | nindent 4 }}
  ports:
    - {name: http, port: {{ $router.service.port | int }}, targetPort: http}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "warmturn.routers" . | toJson }}
  labels:
    {{- include "warmturn.routerLabels" . | nindent 4 }}
    warmturn/metrics: "true"
spec:
  clusterIP: None
  # A router that is draining, or has no worker left, still has turns and metrics.
  publishNotReadyAddresses: true
  selector: {{- include "warmturn.routerLabels" . | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- include "warmturn.routerLabels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "warmturn.routerLabels" . | nindent 6 }}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{ merge (include "warmturn.routerLabels" . | fromYaml) .Values.serviceMonitor.labels | toJson }}
spec:
  selector:
    matchLabels:
      {{- include "warmturn.routerLabels" . | nindent 6 }}
      warmturn/metrics: "true"
  endpoints:
    - port: http
      path: /metrics
      interval: {{ toJson .Values.serviceMonitor.interval }}
      authorization:
        credentials: {name: {{ include "warmturn.keys" . | toJson }}, key: metrics-key}
{{- end }}
