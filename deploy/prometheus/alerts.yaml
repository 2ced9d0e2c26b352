# These expect job="shardline", and the labels `namespace` and `service` to tell servers apart.
groups:
  - name: shardline
    rules:
      - alert: ShardlineDown
        # A deleted pod has no `up` series at all, so this looks for servers that were there in the last hour.
        expr: |
          group by (namespace, service) (last_over_time(up{job="shardline"}[1h]))
            unless on (namespace, service) up{job="shardline"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.service }} cannot be scraped"
          description: The coordinator is not running, or refuses Prometheus's API key.

      - alert: ShardlineNotServing
        expr: |
          max by (namespace, service) (shardline_ready) == 0
            unless sum by (namespace, service) (shardline_gangs{state="loading"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.service }} has no gang that serves or loads"
          description: Look for worker pods that are pending or were refused.

      - alert: ShardlineSlowToLoad
        expr: max by (namespace, service) (shardline_ready) == 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }} has not served for an hour"
          description: "`shardline status` shows how far each gang has loaded."

      - alert: ShardlineGangsRestarting
        expr: sum by (namespace, service) (increase(shardline_gang_restarts_total[30m])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }} has lost three or more gangs in 30 minutes"
          description: The coordinator's log gives each cause.

      - alert: ShardlineIncompleteGang
        expr: sum by (namespace, service) (shardline_idle_ranks) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }} has {{ $value }} ranks that wait for the rest of their gang"
          description: Their GPUs do nothing. Look for worker pods that are pending.

      - alert: ShardlineRequestsFailing
        expr: |
          sum by (namespace, service) (rate(shardline_requests_total{outcome="error"}[5m]))
            / sum by (namespace, service) (rate(shardline_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.service }} fails {{ $value | humanizePercentage }} of its requests"
          description: The coordinator's log gives each cause.

      - alert: ShardlineQueueFull
        expr: sum by (namespace, service) (rate(shardline_requests_total{outcome="queue_full"}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }} refuses requests because its queue is full"
          description: Add replicas.

      - alert: ShardlineSlowFirstToken
        expr: |
          histogram_quantile(
            0.99, sum by (namespace, service, le) (rate(shardline_time_to_first_token_seconds_bucket[5m]))
          ) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }} takes over 10 s to a first token for 1% of its requests"
          description: If requests are queueing, add replicas.

      - alert: ShardlinePreempting
        expr: sum by (namespace, service) (rate(shardline_preemptions_total[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }} keeps running out of KV cache"
          description: Add replicas, lower --max-num-seqs, or use --kv-cache-dtype fp8.
