# PyTorch on several nodes, with a process for each GPU. It needs no Consul.
#
#   nomad job run -var torchrun=/opt/venv/bin/torchrun -var script=/shared/train.py torchrun.nomad.hcl
#
# Nomad places each node's part when it can. A part that is placed early holds its GPUs, and starts
# only when all are placed. So two such jobs can each hold half of what the other needs; if they do,
# stop one. If one part fails before the others have started, stop the job and run it again.
variable "nodes" {
  default = 2
}

variable "gpus_per_node" {
  default = 2
}

variable "torchrun" {
  default = "torchrun"
}

variable "script" {
  default = "local/all_reduce.py"
}

job "torchrun" {
  type        = "batch"
  datacenters = ["dc1"]

  group "main" {
    count = var.nodes

    constraint {
      distinct_hosts = true
    }

    # One part cannot join the others again. After a failure, stop the job and run it anew.
    restart {
      attempts = 0
    }
    reschedule {
      attempts = 0
    }

    network {
      port "master" {}
    }

    # Each part is listed here from the moment that it is placed, before its task starts.
    service {
      provider = "nomad"
      name     = "${JOB}"
      port     = "master"
      tags     = ["rank-${NOMAD_ALLOC_INDEX}"]
    }

    task "main" {
      # Under Docker, also set network_mode = "host" and shm_size.
      driver = "raw_exec"

      config {
        command = var.torchrun
        args    = [var.script]
      }

      # torchrun reads each of its options from a variable, and gives the script RANK and the rest.
      env {
        PET_NNODES         = var.nodes
        PET_NPROC_PER_NODE = var.gpus_per_node
        PET_NODE_RANK      = "${NOMAD_ALLOC_INDEX}"
        PYTHONUNBUFFERED   = 1
      }

      # torchrun gives up on the other nodes after ten minutes, so the waiting is done here. A task
      # does not start while its template reads a Nomad variable that does not exist. Do not create
      # this one: it is among the few that the task may read under ACLs.
      template {
        destination = "local/master.env"
        env         = true
        change_mode = "noop"
        data        = <<-END
          {{ $parts := nomadService (env "NOMAD_JOB_NAME") }}
          {{ if lt (len $parts) ${var.nodes} }}
          {{ nomadVar (printf "nomad/jobs/%s/main/main" (env "NOMAD_JOB_ID")) }}
          {{ end }}
          {{ range $parts }}{{ if .Tags | contains "rank-0" }}
          PET_MASTER_ADDR={{ .Address }}
          PET_MASTER_PORT={{ .Port }}
          {{ end }}{{ end }}
        END
      }

      # A check that the processes reach each other, until you name a script of your own.
      template {
        destination = "local/all_reduce.py"
        data        = <<-END
          import os

          import torch
          import torch.distributed as dist

          if torch.cuda.is_available():
              torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
              device, backend = "cuda", "nccl"
          else:
              device, backend = "cpu", "gloo"
          dist.init_process_group(backend)
          total = torch.tensor(dist.get_rank(), device=device)
          dist.all_reduce(total)
          print(f"rank {dist.get_rank()} on {device}: the ranks add up to {total.item()}\n", end="")
          dist.destroy_process_group()
        END
      }

      resources {
        cpu    = 2000 * var.gpus_per_node
        memory = 4096 * var.gpus_per_node

        device "nvidia/gpu" {
          count = var.gpus_per_node
        }
      }
    }
  }
}
