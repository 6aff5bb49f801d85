{{- if not .Values.keys.secretName }}
{{- $name := include "warmturn.keys" . }}
{{- $earlier := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ toJson $name }}
  labels: {{- include "warmturn.labels" . | nindent 4 }}
data:
  {{- range list "api-key" "admin-key" "metrics-key" "worker-api-key" "kv-secret" }}
  {{ . }}: {{ get $earlier . | default (randAlphaNum 48 | b64enc) | toJson }}
  {{- end }}
{{- end }}
