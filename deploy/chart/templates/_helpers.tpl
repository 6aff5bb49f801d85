{{/* Whatever a user has written goes through toJson, which keeps it one line of text. */}}

{{/* A name of at most 63 characters, from a list of parts. A digest keeps long ones apart. */}}
{{- define "warmturn.name" -}}
{{- $name := join "-" . | replace "." "-" -}}
{{- if gt (len $name) 63 -}}
{{- $name = printf "%s-%s" (trunc 54 $name | trimSuffix "-") (sha256sum $name | trunc 8) -}}
{{- end -}}
{{- $name -}}
{{- end -}}

{{- define "warmturn.router" -}}
{{- include "warmturn.name" (list .Release.Name "router") -}}
{{- end -}}

{{/* The headless Service, which has every router's address. */}}
{{- define "warmturn.routers" -}}
{{- include "warmturn.name" (list .Release.Name "routers") -}}
{{- end -}}

{{- define "warmturn.keys" -}}
{{- .Values.keys.secretName | default (include "warmturn.name" (list .Release.Name "keys")) -}}
{{- end -}}

{{- define "warmturn.image" -}}
{{- required "image: name your build of deploy/Dockerfile" .Values.image -}}
{{- end -}}

{{- define "warmturn.labels" -}}
app.kubernetes.io/name: warmturn
app.kubernetes.io/instance: {{ toJson .Release.Name }}
{{- end -}}

{{- define "warmturn.routerLabels" -}}
{{ include "warmturn.labels" . }}
app.kubernetes.io/component: router
{{- end -}}

{{- define "warmturn.workerLabels" -}}
{{ include "warmturn.labels" . }}
app.kubernetes.io/component: worker
{{- end -}}

{{/* Labels in YAML, as a selector for a command line. */}}
{{- define "warmturn.selector" -}}
{{- $terms := list -}}
{{- range $name, $value := fromYaml . -}}
{{- $terms = append $terms (printf "%s=%s" $name $value) -}}
{{- end -}}
{{- join "," $terms -}}
{{- end -}}

{{/* From the root, a variable's name and the key in the Secret. */}}
{{- define "warmturn.keyVariable" -}}
- name: {{ index . 1 }}
  valueFrom: {secretKeyRef: {name: {{ include "warmturn.keys" (first .) | toJson }}, key: {{ last . }}}}
{{- end -}}

{{- define "warmturn.variables" -}}
{{- range $name, $value := . }}
- {{ dict "name" $name "value" $value | toJson }}
{{- end -}}
{{- end -}}

{{- define "warmturn.items" -}}
{{- range . }}
- {{ toJson . }}
{{- end -}}
{{- end -}}

{{/* What routers and workers take alike from a `pod` table, for the pod's spec. */}}
{{- define "warmturn.placement" -}}
enableServiceLinks: false
securityContext: {{ .podSecurityContext | default dict | toJson }}
{{- range $name, $value := pick . "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" }}
{{ $name }}: {{ toJson $value }}
{{- end -}}
{{- end -}}

{{/* The one set of routing flags that the models ask for, as JSON. */}}
{{- define "warmturn.routing" -}}
{{- $agreed := list -}}
{{- $first := "" -}}
{{- range $name, $model := .Values.models -}}
{{- if hasKey $model "routing" -}}
{{- if and $first (not (deepEqual $agreed $model.routing)) -}}
{{- fail (printf "models.%s.routing differs from models.%s.routing, and one router serves both" $name $first) -}}
{{- end -}}
{{- $agreed = $model.routing -}}
{{- $first = $name -}}
{{- end -}}
{{- end -}}
{{- toJson $agreed -}}
{{- end -}}
