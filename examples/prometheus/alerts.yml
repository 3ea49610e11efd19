# Prometheus alert rules for a paceline run. The thresholds are a place to start.
groups:
  - name: paceline
    rules:
      - alert: TrainingStalled
        # A store with no pod has no batches, and so never counts as finished.
        expr: >-
          changes(paceline_store_version[2m]) == 0
          unless paceline_pod_batches_done == paceline_pod_batches
        for: 3m
        labels: { severity: critical }
        annotations: { summary: "The version has not advanced for minutes." }

      - alert: PushesRefused
        expr: rate(paceline_store_refused_pushes_total[5m]) > 0.01 * rate(paceline_store_pushes_total[5m])
        for: 5m
        labels: { severity: error }
        annotations: { summary: "More than one push in a hundred is refused." }

      - alert: GradientExploding
        expr: paceline_store_grad_norm > 10 * quantile_over_time(0.5, paceline_store_grad_norm[30m])
        for: 1m
        labels: { severity: error }
        annotations: { summary: "The gradient norm is ten times its recent median." }

      - alert: WorkerFailed
        expr: increase(paceline_pod_failures_total[5m]) > 0
        labels: { severity: warning }
        annotations: { summary: "A worker has failed." }

      - alert: Straggler
        expr: paceline_worker_slowdown_ratio > 2
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "Rank {{ $labels.rank }} is over twice as slow as the others." }

      - alert: LittleCompute
        expr: paceline_pod_time_ratio{bottleneck!="compute"} > 0.5
        for: 10m
        labels: { severity: info }
        annotations: { summary: "Over half of the workers' time goes to {{ $labels.bottleneck }}." }

      - alert: NodesFailed
        expr: paceline_cluster_failed_nodes > 0
        for: 1m
        labels: { severity: error }
        annotations: { summary: "{{ $value }} nodes have failed." }

      - alert: MemoryNearlyFull
        expr: paceline_memory_pressure_ratio > 0.95
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "Some memory is over 95% full." }

      - alert: DeviceHot
        expr: paceline_device_temperature_celsius > 85
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "A device is at {{ $value }} °C." }

      - alert: AlertsDropped
        expr: increase(paceline_monitor_dropped_alerts_total[10m]) > 0
        labels: { severity: warning }
        annotations: { summary: "A sink of the monitor is slow or dead." }
