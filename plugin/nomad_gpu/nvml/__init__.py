"""The worker process that holds NVML, and its supervisor."""
