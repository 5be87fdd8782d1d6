route:
  receiver: morning
  group_by: [alertname, run, instance]
  group_wait: 1m # time for a warning's critical cause to inhibit it
  group_interval: 5m
  repeat_interval: 24h
  routes:
    - matchers: [audit != ""] # facts, whose incidents notify by themselves
      receiver: nobody
    - matchers: [severity = "critical"]
      receiver: pager
      group_wait: 5s
      repeat_interval: 4h

inhibit_rules:
  # While a run is paging, its warnings can wait.
  - source_matchers: [severity = "critical", run != ""]
    target_matchers: [severity = "warning"]
    equal: [run]
  - source_matchers: [alertname = "GradvitalsCollectorDown"]
    target_matchers: [severity = "warning", instance != ""]
    equal: [instance]

# Put your own receivers here. Each alert has the annotations `summary`, `link` and `runbook`.
receivers:
  - name: pager
    webhook_configs:
      - url: http://replace-me.invalid/pager
  - name: morning
    webhook_configs:
      - url: http://replace-me.invalid/morning
        send_resolved: false
  - name: nobody
