# Grafana notifies. It hands each alert straight to Alertmanager, which groups and routes it.
apiVersion: 1
policies:
  - orgId: 1
    receiver: alertmanager
    group_by: ["..."]
    group_wait: 1s
    group_interval: 10s
    repeat_interval: 1m # or Alertmanager would take the alert for resolved
