# Prometheus alert rules for the metrics that `metrics_address` serves. One cause gives one alert:
# a GPU's MIG devices count once, and a rule keeps quiet where another names the cause.
groups:
  - name: nomad-gpu
    rules:
      # Leaves out what is an operator's or an owner's doing, and what ends by itself.
      - record: gpu:nomad_gpu_fault:info
        expr: >
          nomad_gpu_unhealthy_info{code!~"((released|cordoned|in-use-outside|changing-form|held-in-[a-z]+-form|gone),?)+"}
          and on (instance) nomad_gpu_plugin_info{mode="serving"}

      - record: instance:nomad_gpu_fault:info
        expr: >
          max by (instance) (gpu:nomad_gpu_fault:info{code=~"fabric-not-ready|grants-unsaved|slots-unknown|regrouped|confidential-not-ready"})
          or max by (instance) (nomad_gpu_plugin_info{mode="unavailable"})

      - alert: GpuUnhealthy
        expr: >
          max by (instance, gpu_uuid) (gpu:nomad_gpu_fault:info)
          unless on (instance) instance:nomad_gpu_fault:info
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $labels.gpu_uuid }} takes no new work:
            {{ printf "gpu:nomad_gpu_fault:info{instance=%q,gpu_uuid=%q}" $labels.instance $labels.gpu_uuid | query | first | label "reason" }}.
            {{- range printf "count by (namespace, job_id) (nomad_gpu_held{instance=%q,gpu_uuid=%q})" $labels.instance $labels.gpu_uuid | query | sortByLabel "job_id" }}
            It hits {{ .Labels.namespace }}/{{ .Labels.job_id }}.{{ end }}

      - alert: GpuDriverUnavailable
        expr: instance:nomad_gpu_fault:info
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $labels.instance }} cannot use its GPUs; run nomad-gpu doctor.
            {{- range printf "count by (namespace, job_id) (nomad_gpu_held{instance=%q})" $labels.instance | query | sortByLabel "job_id" }}
            It hits {{ .Labels.namespace }}/{{ .Labels.job_id }}.{{ end }}

      # A GPU that fails takes its peers' links down, and a hot one slows itself.
      - record: gpu:nomad_gpu_degraded:info
        expr: >
          nomad_gpu_degraded_info{code!="in-use-outside"}
          unless (nomad_gpu_degraded_info{code="nvlinks-down"} and on (instance) gpu:nomad_gpu_fault:info)
          unless (nomad_gpu_degraded_info{code="slowdown"} and on (instance, uuid) nomad_gpu_temperature_celsius > 88)

      - alert: GpuDegraded
        expr: max by (instance) (gpu:nomad_gpu_degraded:info)
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.instance }} has GPUs that serve with a fault; see nomad-gpu list.
            {{- range printf "count by (namespace, job_id) (nomad_gpu_held and on (instance, uuid) gpu:nomad_gpu_degraded:info{instance=%q})" $labels.instance | query | sortByLabel "job_id" }}
            It hits {{ .Labels.namespace }}/{{ .Labels.job_id }}.{{ end }}

      - alert: GpuHot
        expr: >
          max by (instance, gpu_uuid) (nomad_gpu_temperature_celsius) > 88
          unless on (instance, gpu_uuid) gpu:nomad_gpu_fault:info
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.gpu_uuid }} is at {{ $value }} °C.
            {{- range printf "count by (namespace, job_id) (nomad_gpu_held{instance=%q,gpu_uuid=%q})" $labels.instance $labels.gpu_uuid | query | sortByLabel "job_id" }}
            It hits {{ .Labels.namespace }}/{{ .Labels.job_id }}.{{ end }}

      - alert: GpuMemoryOverrun
        expr: >
          time() - max by (namespace, job_id) (nomad_gpu_memory_overrun_timestamp_seconds) < 900
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.job_id }} took more GPU memory than it reserved."

      - alert: GpuCardMissing
        expr: max by (instance, card) (nomad_gpu_unoffered_info{code!="no-slices"})
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot use the GPU at {{ $labels.card }}."

      - alert: GpusLeftReleased
        expr: max by (instance) (nomad_gpu_plugin_info{mode="released"})
        for: 2h
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} is still released; run nomad-gpu resume."

      - alert: GpuWorkerRestarting
        expr: >
          max by (instance) (increase(nomad_gpu_worker_restarts_total[30m])) > 3
          and on (instance) nomad_gpu_plugin_info{mode="serving"}
          unless on (instance) gpu:nomad_gpu_fault:info
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "NVML keeps hanging or crashing on {{ $labels.instance }}."

      # The second half is for a target that has left service discovery. It ends after an hour.
      - alert: GpuExporterDown
        expr: >
          max by (instance) (up{job="nomad-gpu"} == 0)
          or (max by (instance) (max_over_time(nomad_gpu_plugin_info[1h])) unless on (instance) nomad_gpu_plugin_info)
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} gives no GPU metrics, so its faults go unseen."
