# 10 GiB of one GPU, on a node with memory_on_demand.
job "on-demand" {
  type        = "batch"
  datacenters = ["dc1"]

  group "main" {
    task "main" {
      driver = "raw_exec"

      config {
        command = "/bin/sh"
        args    = ["-c", "echo $NOMAD_GPU_MEMORY_MIB MiB of $NOMAD_GPU_UUIDS; exec sleep ${NOMAD_META_seconds}"]
      }

      meta {
        seconds = 1
      }

      resources {
        memory = 64

        device "nvidia/gpu-memory" {
          count = 10

          # Optional. The plugin packs a node's tasks by itself. This makes Nomad also prefer a node
          # with room on a GPU that serves such tasks already, which leaves more GPUs whole.
          affinity {
            attribute = "${device.attr.spare}"
            value     = "false"
            weight    = 100
          }
        }
      }
    }
  }
}
