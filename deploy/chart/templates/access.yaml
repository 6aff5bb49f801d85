{{- $name := include "warmturn.router" . | toJson -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  labels: {{- include "warmturn.routerLabels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  labels: {{- include "warmturn.routerLabels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  labels: {{- include "warmturn.routerLabels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ toJson .Release.Namespace }}}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "warmturn.name" (list .Release.Name "workers") | toJson }}
  labels: {{- include "warmturn.workerLabels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "warmturn.workerLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "warmturn.labels" . | nindent 14 }}
    {{- with .Values.networkPolicy.httpFrom }}
    - from: {{ toJson . }}
      ports: [{port: http}]
    {{- end }}
{{- end }}
