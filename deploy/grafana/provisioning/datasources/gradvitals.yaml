apiVersion: 1
datasources:
  - name: Prometheus
    uid: gradvitals-prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
    jsonData: { timeInterval: 5s, httpMethod: POST }
  - name: Alertmanager
    uid: gradvitals-alertmanager
    type: alertmanager
    access: proxy
    url: http://alertmanager:9093
    jsonData: { implementation: prometheus, handleGrafanaManagedAlerts: false }
