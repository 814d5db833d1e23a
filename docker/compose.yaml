# Figleaf with PostgreSQL, Redis, Prometheus and Grafana. See docs/operations.md.
# Passwords come from .env beside this file, and further settings from figleaf.env.
name: figleaf

x-service: &service
  restart: unless-stopped
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local # rotates logs; the default driver fills the disk

x-figleaf: &figleaf
  <<: *service
  build:
    context: ..
    dockerfile: docker/Dockerfile
  init: true
  cap_drop: [ALL]
  env_file:
    - path: figleaf.env
      required: false
  environment: &settings
    FIGLEAF_DATABASE_URL: postgresql://figleaf:${POSTGRES_PASSWORD:?set it in docker/.env}@postgres/figleaf
    FIGLEAF_BROKER_URL: redis://:${REDIS_PASSWORD:?set it in docker/.env}@redis:6379/0
  volumes:
    - storage:/var/lib/figleaf/storage # unused once FIGLEAF_STORAGE_URL names a bucket
  depends_on:
    setup: {condition: service_completed_successfully}
    redis: {condition: service_healthy}

services:
  setup:
    <<: *figleaf
    command: [sh, /opt/figleaf/setup.sh]
    restart: "no"
    environment:
      <<: *settings
      SKIN_ONLY: ${SKIN_ONLY:-false}
    depends_on:
      postgres: {condition: service_healthy}

  api:
    <<: *figleaf
    command: [figleaf, api, --host, 0.0.0.0]
    environment:
      <<: *settings
      FIGLEAF_API_KEY: ${FIGLEAF_API_KEY:?set it in docker/.env}
    networks: [default, monitoring]
    ports: ["127.0.0.1:8000:8000"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/healthz')"]
      interval: 10s
      start_period: 30s

  worker:
    <<: *figleaf
    command: [figleaf, worker]
    stop_grace_period: 20s
    healthcheck:
      test: [CMD, figleaf, jobs, status, --check]
      interval: 30s
      start_period: 3m

  postgres:
    <<: *service
    image: postgres:17-alpine
    environment:
      POSTGRES_USER: figleaf
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in docker/.env}
    shm_size: 256m
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, since the server that runs during the first start listens on a socket only.
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, figleaf]
      interval: 5s
      start_period: 1m

  redis:
    <<: *service
    image: redis:7-alpine
    # A figleaf.submit task exists only here until a worker has stored its row.
    command: [redis-server, --appendonly, "yes", --save, "", --requirepass, "${REDIS_PASSWORD:?set it in docker/.env}"]
    volumes: ["redis:/data"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in docker/.env}
    healthcheck:
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 5s

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    networks: [monitoring]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:9090/-/ready"]
      interval: 10s

  grafana:
    <<: *service
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it in docker/.env}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/figleaf.json
      # Each of these features makes outbound requests.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
    networks: [monitoring]
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:3000/api/health"]
      interval: 10s
      start_period: 1m

networks:
  monitoring:

volumes:
  storage:
  postgres:
  redis:
  prometheus:
  grafana:
