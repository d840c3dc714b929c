apiVersion: 1
providers:
  - name: calmon
    type: file
    options:
      path: /etc/grafana/dashboards
