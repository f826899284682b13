# One trial for each pair of values, on one GPU each. Those that do not fit wait for a free GPU.
#
#   nomad job run -var 'command=["/opt/venv/bin/python", "/shared/train.py"]' sweep.nomad.hcl
#   nomad job status sweep    # has a row for each trial
variable "command" {
  description = "It is given --learning-rate and --batch-size."
  type        = list(string)
  default     = ["/bin/sh", "-c", "echo \"$@\" on $NOMAD_GPU_UUIDS", "trial"]
}

variable "learning_rates" {
  type    = list(string)
  default = ["0.01", "0.001", "0.0001"]
}

variable "batch_sizes" {
  type    = list(string)
  default = ["32", "128"]
}

job "sweep" {
  type        = "batch"
  datacenters = ["dc1"]

  dynamic "group" {
    for_each = setproduct(var.learning_rates, var.batch_sizes)
    iterator = trial
    labels   = ["rate-${trial.value[0]}-batch-${trial.value[1]}"]

    content {
      # A trial that fails is placed once more, in case its GPU was at fault. The others go on.
      restart {
        attempts = 0
      }
      reschedule {
        attempts = 1
      }

      task "main" {
        driver = "raw_exec"

        config {
          command = var.command[0]
          args = concat(
            slice(var.command, 1, length(var.command)),
            ["--learning-rate", trial.value[0], "--batch-size", trial.value[1]],
          )
        }

        resources {
          cpu    = 2000
          memory = 2048

          # For several trials on each GPU, ask for GiB instead: see gpu-memory.nomad.hcl.
          device "nvidia/gpu" {}
        }
      }
    }
  }
}
