# For `promtool test rules`. Each alert fires for the server `bad`, and never for `good`.
rule_files: [../../deploy/prometheus/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: down, by failed scrapes or by a target that has gone
    interval: 1m
    input_series:
      - {series: 'up{job="shardline",service="good",instance="old"}', values: 1 1 0 stale}
      - {series: 'up{job="shardline",service="good",instance="new"}', values: _x4 0 1x30}
      - {series: 'up{job="shardline",service="bad"}', values: 1 1 0x30}
      - {series: 'up{job="shardline",service="gone"}', values: 1 1 stale}
    promql_expr_test:
      - {expr: &firing 'group by (alertname, service) (ALERTS{alertstate="firing"})', eval_time: 6m}
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="ShardlineDown",service="bad"}', value: 1}
          - {labels: '{alertname="ShardlineDown",service="gone"}', value: 1}

  - name: not ready, with and without a gang that loads
    interval: 1m
    input_series:
      - {series: 'shardline_ready{service="good"}', values: 0x30 1x40}
      - {series: 'shardline_gangs{service="good",state="loading"}', values: 1x30 0x40}
      - {series: 'shardline_ready{service="slow"}', values: 0x70}
      - {series: 'shardline_gangs{service="slow",state="loading"}', values: 1x70}
      - {series: 'shardline_ready{service="bad"}', values: 0x20 1x50}
      - {series: 'shardline_gangs{service="bad",state="loading"}', values: 0x70}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: [{labels: '{alertname="ShardlineNotServing",service="bad"}', value: 1}]
      - expr: *firing
        eval_time: 65m
        exp_samples: [{labels: '{alertname="ShardlineSlowToLoad",service="slow"}', value: 1}]

  - name: gangs that restart, or never fill
    interval: 1m
    input_series:
      - {series: 'shardline_gang_restarts_total{service="good"}', values: 0x10 1x10 2x20}
      - {series: 'shardline_gang_restarts_total{service="bad"}', values: 0x10 1x5 2x5 3x20}
      - {series: 'shardline_idle_ranks{service="good"}', values: 0x24 8x10}
      - {series: 'shardline_idle_ranks{service="bad"}', values: 8x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="ShardlineGangsRestarting",service="bad"}', value: 1}
          - {labels: '{alertname="ShardlineIncompleteGang",service="bad"}', value: 1}

  - name: overload
    interval: 1m
    input_series:
      - {series: 'shardline_requests_total{service="good",outcome="stop"}', values: 0+1000x30}
      - {series: 'shardline_requests_total{service="good",outcome="error"}', values: 0+1x30}
      - {series: 'shardline_requests_total{service="good",outcome="queue_full"}', values: 0x22 50x10}
      - {series: 'shardline_requests_total{service="bad",outcome="stop"}', values: 0+90x30}
      - {series: 'shardline_requests_total{service="bad",outcome="error"}', values: 0+5x30}
      - {series: 'shardline_requests_total{service="bad",outcome="queue_full"}', values: 0+5x30}
      - {series: 'shardline_preemptions_total{service="good"}', values: 0+1x30}
      - {series: 'shardline_preemptions_total{service="bad"}', values: 0+60x30}
      - {series: 'shardline_time_to_first_token_seconds_bucket{service="good",le="10.0"}', values: 0+999x30}
      - {series: 'shardline_time_to_first_token_seconds_bucket{service="good",le="25.0"}', values: 0+1000x30}
      - {series: 'shardline_time_to_first_token_seconds_bucket{service="good",le="+Inf"}', values: 0+1000x30}
      - {series: 'shardline_time_to_first_token_seconds_bucket{service="bad",le="10.0"}', values: 0+90x30}
      - {series: 'shardline_time_to_first_token_seconds_bucket{service="bad",le="25.0"}', values: 0+100x30}
      - {series: 'shardline_time_to_first_token_seconds_bucket{service="bad",le="+Inf"}', values: 0+100x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 24m
        exp_samples:
          - {labels: '{alertname="ShardlineRequestsFailing",service="bad"}', value: 1}
          - {labels: '{alertname="ShardlineQueueFull",service="bad"}', value: 1}
          - {labels: '{alertname="ShardlineSlowFirstToken",service="bad"}', value: 1}
          - {labels: '{alertname="ShardlinePreempting",service="bad"}', value: 1}
    alert_rule_test:
      - alertname: ShardlineRequestsFailing
        eval_time: 24m
        exp_alerts:
          - exp_labels: {service: bad, severity: critical}
            exp_annotations: {summary: bad fails 5% of its requests, description: The coordinator's log gives each cause.}
