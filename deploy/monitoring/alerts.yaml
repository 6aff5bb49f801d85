# Prometheus rules. Set the two latency targets to your own, each at a bound of its histogram's buckets.
groups:
  - name: warmturn
    rules:
      - alert: WarmturnNoWorker
        expr: sum by (job, instance, model) (warmturn_worker_up{model!=""}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No worker of {{ $labels.model }} takes turns from {{ $labels.instance }}."
      - alert: WarmturnNoModel
        # A model's series go with its last worker.
        expr: warmturn_open_requests unless on (job, instance) warmturn_worker_up{model!=""}
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "The router {{ $labels.instance }} knows no worker that has answered."
      - alert: WarmturnWorkerDown
        expr: warmturn_worker_up == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} takes no turns. /status on {{ $labels.instance }} says why."
      - alert: WarmturnRouterDown
        expr: max by (job) (warmturn_routers_listed - warmturn_routers_up) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} router(s) do not answer their peers. Any that still serve can overfill the fleet."
      - alert: WarmturnAttemptsFail
        expr: |
          sum by (job, model) (rate(warmturn_requests_total{outcome="failed"}[5m]))
            / sum by (job, model) (rate(warmturn_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Workers of {{ $labels.model }} fail {{ $value | humanizePercentage }} of attempts."
      - alert: WarmturnFleetFull
        expr: max by (job, model) (warmturn_gate_demand) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} needs {{ $value | humanizePercentage }} of its workers."
      - alert: WarmturnSessionsPaused
        expr: sum by (job, model) (warmturn_gate_paused_sessions) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} admitted session(s) of {{ $labels.model }} are held for lack of room."
      - alert: WarmturnRouterFull
        expr: rate(warmturn_turned_away_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} answers 429. Raise --max-concurrent-requests, or add a router."
      - alert: WarmturnSlowFirstTokens
        expr: |
          histogram_quantile(0.9, sum by (job, model, le) (rate(warmturn_first_byte_seconds_bucket[5m]))) > 2.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of {{ $labels.model }}'s first tokens take over {{ $value | humanizeDuration }}."
      - alert: WarmturnSlowOutput
        expr: |
          histogram_quantile(0.9,
            sum by (job, model, le) (rate(warmturn_time_per_output_token_seconds_bucket[5m]))) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of {{ $labels.model }}'s answers take over {{ $value | humanizeDuration }} a token."
      - alert: WarmturnCacheMisses
        expr: |
          sum by (job, model) (rate(warmturn_hit_tokens_total{kind="missed"}[15m]))
            / sum by (job, model) (rate(warmturn_hit_tokens_total{kind="believed"}[15m])) > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            Workers of {{ $labels.model }} lack {{ $value | humanizePercentage }} of what they are believed to have.
            Look for traffic that bypasses the routers, or a chat template that rewrites history.
