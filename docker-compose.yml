# docker compose up --build     a simulated server with a planted fault; Grafana at http://localhost:3000
#
# TOOLSOAK_BASE_URL   a real server to test instead
# TOOLSOAK_API_KEY    its key
# TOOLSOAK_WORKERS    worker containers [2]
# TOOLSOAK_OPTIONS    more options for `toolsoak run`, such as "--soak 1h"
# TOOLSOAK_USER       UID:GID that owns the results in ./compose-runs [1000:1000]
name: toolsoak

x-confined: &confined
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-toolsoak: &toolsoak
  <<: *confined
  build: .
  init: true
  user: ${TOOLSOAK_USER:-1000:1000}

x-client: &client
  <<: *toolsoak
  environment: [TOOLSOAK_API_KEY]
  extra_hosts: ["host.docker.internal:host-gateway"]

services:
  simulator:
    <<: *toolsoak
    command: simulate --host 0.0.0.0 --port 8000 --token-interval 4ms --fault missing-open-wrapper,rate=0.1,from=11
    healthcheck:
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 8000), 2)"]
      interval: 2s
      retries: 30

  # Docker creates a missing host folder as root. This hands it to the user of the master, and exits.
  results:
    <<: *toolsoak
    user: "0:0"
    cap_add: [CHOWN]
    network_mode: none
    entrypoint: [chown, "${TOOLSOAK_USER:-1000:1000}", /app/runs]
    volumes: ["./compose-runs:/app/runs"]

  master:
    <<: *client
    command: >-
      run --base-url ${TOOLSOAK_BASE_URL:-http://simulator:8000}
      --expect-workers ${TOOLSOAK_WORKERS:-2} --master-bind-host 0.0.0.0 --master-port 5557
      --metrics-host 0.0.0.0 --metrics-port 9464
      ${TOOLSOAK_API_KEY:+--api-key-env TOOLSOAK_API_KEY} ${TOOLSOAK_OPTIONS:-}
    volumes: ["./compose-runs:/app/runs"]
    stop_grace_period: 1m # to drain and write the report
    depends_on:
      results: { condition: service_completed_successfully }
      simulator: { condition: service_healthy }
      prometheus: { condition: service_started }

  worker:
    <<: *client
    command: worker --master-host master --master-port 5557
    deploy:
      replicas: ${TOOLSOAK_WORKERS:-2}
    depends_on: [master]

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.13.2
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./grafana/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  grafana:
    <<: *confined
    image: grafana/grafana:13.2.4
    ports: ["127.0.0.1:3000:3000"]
    environment:
      # Anyone on this machine may look. Logging in is off, and with it the default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/toolsoak.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
    volumes:
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
    depends_on: [prometheus]

volumes:
  prometheus:
