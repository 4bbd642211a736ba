groups:
  - name: gemm
    rules:
      - alert: GemmDown
        expr: up{job="gemm"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer, or does not accept the key"
      - alert: GemmDefect
        expr: sum by (instance) (increase(gemm_requests_total{status="500"}[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} answered 500; its log has the request's id"
      - alert: GemmOverloaded
        expr: >-
          sum by (instance) (rate(gemm_requests_total{status=~"429|503"}[5m]))
          / sum by (instance) (rate(gemm_requests_total[5m])) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} refuses over 5% of its requests"
      - alert: GemmEngineSetAside
        expr: gemm_engine_up == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.engine }} of {{ $labels.instance }} has failed; /v1/engines says why"
      - alert: GemmStoreFull
        expr: sum by (instance) (increase(gemm_requests_total{status="507"}[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "The data folder of {{ $labels.instance }} has no room"
      - alert: GemmEstimatesOff
        expr: >-
          histogram_quantile(0.5, sum by (instance, engine, le) (rate(gemm_estimate_ratio_bucket[30m]))) > 3
        for: 1h
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.engine }} is far slower than calibrated: it is shared or throttled"
