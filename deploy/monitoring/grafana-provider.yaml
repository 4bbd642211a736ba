apiVersion: 1
providers:
  - { name: gemm, type: file, options: { path: /dashboards } }
