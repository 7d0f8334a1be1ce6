global:
  scrape_interval: 2s # a stage can be over in seconds
  evaluation_interval: 5s

rule_files:
  - rules.yml

scrape_configs:
  - job_name: toolsoak
    static_configs:
      - targets: [master:9464]

  # The master relays the target's own series, so Prometheus needs neither its address nor its key.
  - job_name: vllm
    metrics_path: /server-metrics
    static_configs:
      - targets: [master:9464]
