# Prometheus alert rules for the metrics that `metrics_address` serves.
groups:
  - name: nomad-gpu
    rules:
      - alert: GpuUnhealthy
        # A release is an operator's doing, and has its own alert.
        expr: nomad_gpu_unhealthy_info unless on (instance) nomad_gpu_plugin_info{mode="released"}
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.uuid }} takes no new work: {{ $labels.reason }}"

      - alert: GpuDriverUnavailable
        expr: nomad_gpu_plugin_info{mode="unavailable"}
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot use its NVIDIA driver; run nomad-gpu doctor"

      - alert: GpusLeftReleased
        expr: nomad_gpu_plugin_info{mode="released"}
        for: 2h
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} is still released; run nomad-gpu resume"

      - alert: GpuHot
        expr: max by (instance, gpu_uuid) (nomad_gpu_temperature_celsius) > 88
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.gpu_uuid }} is at {{ $value }} °C"

      - alert: GpuWorkerRestarting
        expr: >
          increase(nomad_gpu_worker_restarts_total[30m]) > 3
          and on (instance) nomad_gpu_plugin_info{mode="serving"}
        labels:
          severity: warning
        annotations:
          summary: "NVML keeps hanging or crashing on {{ $labels.instance }}"
