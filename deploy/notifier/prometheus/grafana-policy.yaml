# Prometheus notifies. Grafana's rules still show their state, but are all muted except the one for its outage.
apiVersion: 1
muteTimes:
  - orgId: 1
    name: always
    time_intervals:
      - times: [{ start_time: "00:00", end_time: "24:00" }]
policies:
  - orgId: 1
    receiver: alertmanager
    routes:
      - object_matchers: [[alertname, "=", GradvitalsPrometheusDown]]
        group_by: ["..."]
        group_wait: 1s
        group_interval: 10s
        repeat_interval: 1m # or Alertmanager would take the alert for resolved
      - object_matchers: [[grafana_folder, "=", gradvitals]]
        mute_time_intervals: [always]
