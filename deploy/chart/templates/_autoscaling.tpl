{{/* Each group of a model grows by the same factor, which keeps prefill and decode workers in proportion. */}}
{{- define "warmturn.scaledObject" -}}
{{- $root := .root }}
{{- $scaling := $root.Values.autoscaling }}
{{- if not $scaling.prometheusUrl }}
{{- fail (printf "%s.maxReplicas needs autoscaling.prometheusUrl" .place) }}
{{- end }}
{{- if or (lt (int .group.replicas) 1) (lt (int .group.maxReplicas) (int .group.replicas)) }}
{{- fail (printf "%s.replicas must be from 1 to its maxReplicas" .place) }}
{{- end }}
{{- if concat (include "warmturn.routing" $root | fromJsonArray) $root.Values.router.args | has "--no-gate" }}
{{- fail (printf "%s.maxReplicas scales on the gate's demand, and the router has --no-gate" .place) }}
{{- end }}
{{- $query := printf "max(warmturn_gate_demand{namespace=%q,service=%q,model=%q})" $root.Release.Namespace (include "warmturn.routers" $root) .model.servedName -}}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ toJson .name }}
  labels: {{ toJson .labels }}
spec:
  scaleTargetRef: {name: {{ toJson .name }}}
  minReplicaCount: {{ .group.replicas | int }}
  maxReplicaCount: {{ .group.maxReplicas | int }}
  advanced:
    horizontalPodAutoscalerConfig:
      name: {{ toJson .name }}
      behavior:
        scaleDown:
          stabilizationWindowSeconds: {{ $scaling.scaleDownAfterSeconds | int }}
          # One at a time, so that the others can take its sessions.
          policies:
            - {type: Pods, value: 1, periodSeconds: {{ min .pod.terminationGracePeriodSeconds 1800 }}}
  triggers:
    - type: prometheus
      # Demand is in fleets of the present size, so it is not divided among the pods.
      metricType: Value
      metadata:
        serverAddress: {{ toJson $scaling.prometheusUrl }}
        query: {{ toJson $query }}
        threshold: {{ $scaling.targetDemand | quote }}
        # No figure is not the same as no demand.
        ignoreNullValues: "false"
{{- end -}}
