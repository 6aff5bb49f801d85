apiVersion: v2
name: warmturn
description: KV-cache-centric serving for agent workloads, with its routers and workers.
type: application
version: 0.1.0
kubeVersion: ">=1.28.0-0"
