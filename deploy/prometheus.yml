global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - calmon.rules.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]

scrape_configs:
  - job_name: calmon
    authorization:
      credentials_file: /run/secrets/calmon_read_token
    static_configs:
      - targets: ["calmon:8750"]
