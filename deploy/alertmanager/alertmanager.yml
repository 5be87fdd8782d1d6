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
  # An inhibited warning may never be sent, so these name only what a page makes redundant.
  - source_matchers: [severity = "critical", 'kind =~ "non_finite|loss_scale_collapse|loss_spike|exploding_gradients"']
    target_matchers: [severity = "warning", 'kind =~ "exploding_gradients|saturation|no_progress"']
    equal: [run]
  - source_matchers: [severity = "critical", 'kind =~ "rank_silent|run_stalled"']
    target_matchers: [severity = "warning", 'kind =~ "run_stalled|monitoring_gap"']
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
