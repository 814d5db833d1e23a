apiVersion: 1
providers:
  - name: Figleaf
    type: file
    options:
      path: /etc/grafana/dashboards
