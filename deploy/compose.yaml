# One server on the CPU, with Prometheus and Grafana. Add compose.gpu.yaml for GPUs. See docs/containers.md.
name: shardline

services:
  shardline:
    image: shardline:cpu
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args:
        TORCH_INDEX: https://download.pytorch.org/whl/cpu
    command:
      - serve
      - ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --host=0.0.0.0
      - --tensor-parallel-size=${TENSOR_PARALLEL_SIZE:-1}
    environment:
      SHARDLINE_API_KEY: ${SHARDLINE_API_KEY:?choose a key for clients and Prometheus to send}
      HF_TOKEN:
    ports:
      - 127.0.0.1:8000:8000
      - 127.0.0.1:50051:50051
    volumes:
      - cache:/cache
    healthcheck:
      test: [CMD, wget, --quiet, --tries=1, --output-document=-, "http://127.0.0.1:8000/health"]
      interval: 10s
      start_period: 2h
    init: true
    read_only: true
    tmpfs: ["/tmp:exec,mode=1777"]
    cap_drop: [ALL]
    shm_size: 8gb
    stop_grace_period: 60s # Longer than --drain-timeout.
    restart: on-failure:3

  prometheus:
    image: prom/prometheus:v3.5.0
    secrets: [api_key]
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      # Anyone on this machine may look, and there is no account with a default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/shardline/dashboard.json
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./grafana/dashboard.json:/etc/shardline/dashboard.json:ro

secrets:
  api_key:
    environment: SHARDLINE_API_KEY

volumes:
  cache:
  prometheus:
