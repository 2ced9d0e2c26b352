global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: shardline
    authorization:
      credentials_file: /run/secrets/api_key
    static_configs:
      - targets: ["shardline:8000"]
        # The dashboard and the alerts tell servers apart by these, which the chart's ServiceMonitor sets too.
        labels: {namespace: compose, service: shardline}
