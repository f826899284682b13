# A share of a GPU, on a node where replicas is above 1.
# With shared_type = "gpu-shared", ask for "nvidia/gpu-shared" instead.
job "shared" {
  type        = "batch"
  datacenters = ["dc1"]

  group "main" {
    task "main" {
      driver = "raw_exec"

      config {
        command = "/bin/sh"
        args    = ["-c", "echo $NOMAD_GPU_UUIDS; exec sleep ${NOMAD_META_seconds}"]
      }

      meta {
        seconds = 1
      }

      resources {
        memory = 64

        device "nvidia/gpu" {
          constraint {
            attribute = "${device.attr.shared}"
            value     = "true"
          }
        }
      }
    }
  }
}
