global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

# To be notified, name an Alertmanager:
# alerting:
#   alertmanagers:
#     - static_configs:
#         - targets: ["alertmanager:9093"]

scrape_configs:
  - job_name: figleaf
    static_configs:
      - targets: ["api:8000"] # every API process, and no worker
