global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - rules.yml

alerting:
  alertmanagers:
    - file_sd_configs:
        - files: [alertmanagers.json] # from notifier/, where it is empty if Grafana notifies

scrape_configs:
  - job_name: gradvitals # the rule for a dead collector looks for this name
    authorization:
      credentials_file: /run/secrets/read-credential
    static_configs:
      - targets: ["collector:9557"] # list every shard
