apiVersion: 1
providers:
  - name: toolsoak
    type: file
    options:
      path: /etc/grafana/dashboards
