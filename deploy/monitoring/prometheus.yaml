global:
  scrape_interval: 5s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: gemm
    authorization:
      credentials_file: api-key # Beside this file. Compose fills it from GEMM_API_KEY.
    static_configs:
      - targets: ["gemm:8000"]
