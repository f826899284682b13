# For nodes with metrics_address = ":9445". The rules go by this job's name.
rule_files:
  - alerts.yml

scrape_configs:
  - job_name: nomad-gpu
    scrape_interval: 15s
    static_configs:
      - targets: ["gpu-1:9445", "gpu-2:9445"]
