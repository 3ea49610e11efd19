# Run with `promtool test rules alerts-test.yml`.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'paceline_store_version{job="busy"}', values: 0+10x20 }
      - { series: 'paceline_store_version{job="stuck"}', values: 0 10 20+0x18 }
      - { series: 'paceline_store_version{job="done"}', values: 0 10 20+0x18 }
      - { series: 'paceline_pod_batches{job="done"}', values: 20+0x20 }
      - { series: 'paceline_pod_batches_done{job="done"}', values: 0 10 20+0x18 }
      - { series: 'paceline_store_pushes_total{job="busy"}', values: 0+10x20 }
      - { series: 'paceline_store_refused_pushes_total{job="busy"}', values: 0+1x20 }
      - { series: 'paceline_store_grad_norm{job="busy"}', values: 1+0x15 50+0x4 }
    alert_rule_test:
      - { alertname: TrainingStalled, eval_time: 4m }
      - alertname: TrainingStalled
        eval_time: 10m
        exp_alerts:
          - exp_labels: { job: stuck, severity: critical }
            exp_annotations: { summary: "The version has not advanced for minutes." }
      - alertname: PushesRefused
        eval_time: 10m
        exp_alerts:
          - exp_labels: { job: busy, severity: error }
            exp_annotations: { summary: "More than one push in a hundred is refused." }
      - { alertname: GradientExploding, eval_time: 15m }
      - alertname: GradientExploding
        eval_time: 18m
        exp_alerts:
          - exp_labels: { job: busy, severity: error }
            exp_annotations: { summary: "The gradient norm is ten times its recent median." }
