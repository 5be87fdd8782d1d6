name: gradvitals

services:
  collector:
    build: .
    image: gradvitals:0.1.0
    command: [--token-file=/run/secrets/token, "--public-url=${PUBLIC_URL}"]
    secrets: [token]
    ports: ["5557:5557", "9557:9557"] # each needs a secret
    volumes: ["collector:/var/lib/gradvitals"]
    ulimits:
      nofile: 65536
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.16.0
    secrets: [read-credential]
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./prometheus/rules.yml:/etc/prometheus/rules.yml:ro
      - ./notifier/${NOTIFIER:?prometheus or grafana}/alertmanagers.json:/etc/prometheus/alertmanagers.json:ro
      - prometheus:/prometheus
    restart: unless-stopped

  alertmanager:
    image: prom/alertmanager:v0.35.1
    command: [--config.file=/etc/alertmanager/alertmanager.yml, --storage.path=/alertmanager, --cluster.listen-address=]
    ports: ["127.0.0.1:9093:9093"]
    volumes:
      - ./alertmanager/alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro
      - alertmanager:/alertmanager
    restart: unless-stopped

  grafana:
    image: grafana/grafana:13.3.2
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/grafana-password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/fleet.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_AUTO_UPDATE: "false" # or each start would replace the image's Prometheus plugin
    secrets: [grafana-password]
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - ./grafana/alerting-contact.yaml:/etc/grafana/provisioning/alerting/contact.yaml:ro
      - ./grafana/alerting-rules.yaml:/etc/grafana/provisioning/alerting/rules.yaml:ro
      - ./notifier/${NOTIFIER}/grafana-policy.yaml:/etc/grafana/provisioning/alerting/policy.yaml:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped

secrets:
  token: { file: secrets/token }
  read-credential: { file: secrets/read-credential }
  grafana-password: { file: secrets/grafana-password }

volumes:
  collector:
  prometheus:
  alertmanager:
  grafana:
