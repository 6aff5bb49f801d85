# docs/kubernetes.md explains these. In `command`, `args` and `env`, Kubernetes expands $(NAME), and $$ is a dollar sign.

formatVersion: 1

# Required: your build of deploy/Dockerfile.
image: ""
imagePullSecrets: []

keys:
  # A Secret with api-key, admin-key, metrics-key, worker-api-key and kv-secret. Without one, the chart makes them up, once.
  secretName: ""
  # A Secret whose `teams.toml` is the file of --teams.
  teamsSecretName: ""

router:
  replicas: 1
  # More flags of `warmturn route`.
  args: []
  # Each has a `pattern` and a `model`. The first that matches wins.
  modelAliases: []
  # "::" where pods have IPv6 addresses.
  host: 0.0.0.0
  drainTimeoutSeconds: 180
  service:
    type: ClusterIP
    port: 8000
    annotations: {}
  pod:
    resources:
      requests: {cpu: "1", memory: 1Gi}
    podSecurityContext:
      runAsNonRoot: true
      seccompProfile: {type: RuntimeDefault}
    securityContext:
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}

# `warmturn print-values` writes these. With none, the router waits for pods that have its selector's labels.
models: {}

# For every worker. A model's `pod` goes over this, and a group's over that.
workerPod:
  gpuResource: nvidia.com/gpu
  startupSeconds: 1200
  terminationGracePeriodSeconds: 300
  # A new worker is ready before an old one leaves, so a rollout needs spare GPUs for one.
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  podSecurityContext:
    seccompProfile: {type: RuntimeDefault}
  securityContext:
    allowPrivilegeEscalation: false
    capabilities: {drop: [ALL]}

# Engines' side channels take no key, so only this release's pods may reach its workers.
networkPolicy:
  enabled: true
  # More NetworkPolicy peers, such as a Prometheus that scrapes the engines. They reach only the HTTP port.
  httpFrom: []

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

# KEDA scales each group of workers that has a `maxReplicas`.
autoscaling:
  prometheusUrl: ""
  targetDemand: 0.8
  # A worker that leaves takes its share of the cache with it.
  scaleDownAfterSeconds: 900
