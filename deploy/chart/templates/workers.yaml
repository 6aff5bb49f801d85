{{- $names := dict (include "warmturn.router" .) "the router" }}
{{- range $modelName, $model := .Values.models }}
{{- range $groupName, $group := $model.workers }}
{{- $place := printf "models.%s.workers.%s" $modelName $groupName }}
{{- $name := include "warmturn.name" (list $.Release.Name $modelName $groupName) }}
{{- if hasKey $names $name }}
{{- fail (printf "%s would have the same name as %s: rename one" $place (get $names $name)) }}
{{- end }}
{{- $_ := set $names $name $place }}
{{- $pod := mergeOverwrite (deepCopy $.Values.workerPod) (deepCopy ($model.pod | default dict)) (deepCopy ($group.pod | default dict)) }}
{{- $labels := merge (include "warmturn.workerLabels" $ | fromYaml) (dict "warmturn/model" $modelName "warmturn/group" $groupName) }}
{{- $it := dict "root" $ "name" $name "place" $place "labels" $labels "model" $model "group" $group "pod" $pod }}
---
{{ include "warmturn.workerDeployment" $it }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ toJson $name }}
  labels: {{ toJson $labels }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ toJson $labels }}
{{- if $group.maxReplicas }}
---
{{ include "warmturn.scaledObject" $it }}
{{- end }}
{{- end }}
{{- end }}
