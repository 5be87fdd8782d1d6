# Prometheus notifies. Grafana's rules still show their state, but are always muted.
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
      - object_matchers: [[grafana_folder, "=", gradvitals]]
        mute_time_intervals: [always]
