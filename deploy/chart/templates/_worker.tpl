{{- define "warmturn.workerDeployment" -}}
{{- $root := .root }}
{{- $pod := .pod }}
{{- $group := .group }}
{{- $resources := deepCopy ($pod.resources | default dict) }}
{{- with $group.gpus }}
{{- $resources = merge $resources (dict "limits" (dict $pod.gpuResource (int .))) }}
{{- end }}
{{- if and $group.diskCacheBytes (not $pod.diskStorageClass) }}
{{- $resources = merge $resources (dict "requests" (dict "ephemeral-storage" (int64 $group.diskCacheBytes))) }}
{{- end }}
{{- $variables := merge (deepCopy ($pod.env | default dict)) ($group.env | default dict) }}
{{- if .model.addWarmturn }}
{{- $_ := set $variables "PYTHONPATH" (list "/opt/warmturn" $variables.PYTHONPATH | compact | join ":") }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ toJson .name }}
  labels: {{ toJson .labels }}
spec:
  {{- /* Otherwise each upgrade would undo what KEDA has done. */}}
  {{- if not $group.maxReplicas }}
  replicas: {{ $group.replicas | int }}
  {{- end }}
  progressDeadlineSeconds: {{ add $pod.startupSeconds $pod.terminationGracePeriodSeconds 600 }}
  strategy:
    rollingUpdate: {{ toJson $pod.rollingUpdate }}
  selector:
    matchLabels: {{ toJson .labels }}
  template:
    metadata:
      labels: {{ merge (dict "warmturn/role" $group.role) .labels ($pod.labels | default dict) | toJson }}
      annotations: {{ merge (dict "warmturn/served-model-name" .model.servedName) ($pod.annotations | default dict) | toJson }}
    spec:
      automountServiceAccountToken: false
      {{- with $pod.serviceAccountName }}
      serviceAccountName: {{ toJson . }}
      {{- end }}
      imagePullSecrets: {{ toJson $root.Values.imagePullSecrets }}
      terminationGracePeriodSeconds: {{ $pod.terminationGracePeriodSeconds | int }}
      {{- include "warmturn.placement" $pod | nindent 6 }}
      {{- if .model.addWarmturn }}
      # Our plug-in and our check of the key need nothing that vLLM lacks, so its own image will do.
      initContainers:
        - name: add-warmturn
          image: {{ include "warmturn.image" $root | toJson }}
          command:
            - python3
            - -c
            - import shutil, sys, warmturn; shutil.copytree(warmturn.__path__[0], sys.argv[1], dirs_exist_ok=True)
            - /opt/warmturn/warmturn
          resources:
            requests: {cpu: 100m, memory: 64Mi}
            limits: {cpu: "1", memory: 256Mi}
          securityContext: {{ $pod.securityContext | default dict | toJson }}
          volumeMounts:
            - {name: warmturn, mountPath: /opt/warmturn}
      {{- end }}
      containers:
        - name: worker
          image: {{ .model.image | default (include "warmturn.image" $root) | toJson }}
          command: {{- include "warmturn.items" $group.command | indent 12 }}
          args: {{ $group.args | default list | toJson }}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            {{- include "warmturn.keyVariable" (list $root "WARMTURN_WORKER_API_KEY" "worker-api-key") | nindent 12 }}
            {{- include "warmturn.keyVariable" (list $root "WARMTURN_KV_SECRET" "kv-secret") | nindent 12 }}
            # For the preStop hook.
            {{- include "warmturn.keyVariable" (list $root "WARMTURN_METRICS_KEY" "metrics-key") | nindent 12 }}
            - name: WARMTURN_ROUTERS
              value: {{ printf "%s.%s.svc:8000" (include "warmturn.routers" $root) $root.Release.Namespace | toJson }}
            - name: WARMTURN_PRE_STOP_S
              value: {{ sub $pod.terminationGracePeriodSeconds 10 | quote }}
            {{- include "warmturn.variables" $variables | indent 12 }}
          envFrom: {{ $pod.envFrom | default list | toJson }}
          ports:
            {{- range $name, $port := $group.ports }}
            - {name: {{ toJson $name }}, containerPort: {{ int $port }}}
            {{- end }}
          # An engine that has failed a probe is not kept up for the routers' sake.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 30
            failureThreshold: {{ div $pod.startupSeconds 2 }}
            terminationGracePeriodSeconds: 10
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 30
            timeoutSeconds: 30
            failureThreshold: 4
            terminationGracePeriodSeconds: 10
          # SGLang answers by generating a token, which takes a while under load.
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5, timeoutSeconds: 30}
          lifecycle:
            preStop:
              exec:
                command: [python3, -I, -c, {{ $root.Files.Get "files/pre_stop.py" | toJson }}]
          resources: {{ toJson $resources }}
          securityContext: {{ $pod.securityContext | default dict | toJson }}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            {{- if .model.addWarmturn }}
            - {name: warmturn, mountPath: /opt/warmturn, readOnly: true}
            {{- end }}
            {{- if $group.diskCacheBytes }}
            - {name: disk-cache, mountPath: /disk-cache}
            {{- end }}
            {{- include "warmturn.items" $pod.volumeMounts | indent 12 }}
      volumes:
        # An engine's ranks share memory, and a container's own /dev/shm has 64 MiB.
        - {name: shm, emptyDir: {medium: Memory}}
        {{- if .model.addWarmturn }}
        - {name: warmturn, emptyDir: {}}
        {{- end }}
        {{- if and $group.diskCacheBytes $pod.diskStorageClass }}
        - name: disk-cache
          ephemeral:
            volumeClaimTemplate:
              spec:
                accessModes: [ReadWriteOnce]
                storageClassName: {{ toJson $pod.diskStorageClass }}
                # The file system takes some for itself.
                resources: {requests: {storage: {{ mulf $group.diskCacheBytes 1.1 | int64 }}}}
        {{- else if $group.diskCacheBytes }}
        - {name: disk-cache, emptyDir: {}}
        {{- end }}
        {{- include "warmturn.items" $pod.volumes | indent 8 }}
{{- end -}}
