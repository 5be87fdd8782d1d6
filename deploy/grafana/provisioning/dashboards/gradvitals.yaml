apiVersion: 1
providers:
  - name: gradvitals
    orgId: 1
    folder: gradvitals
    type: file
    options:
      path: /etc/grafana/dashboards
