# A replica of a GPU, on a node where replicas is above 1. Its memory is not limited.
# The constraint is optional: without it, the job also takes a GPU that has no replicas.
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
