# Moves allocations off failed GPUs. It needs Nomad 1.5, and a node with raw_exec, which is off by
# default. Where that driver is off, use examples/nomad-gpu-rescue.service instead.
#
# The job needs no stored token and no certificate. Leave out the first command if ACLs are off:
#
#   nomad acl policy apply -namespace default -job gpu-rescue gpu-rescue examples/rescue.policy.hcl
#   nomad job run examples/jobs/rescue.nomad.hcl
variable "program" {
  default = "/opt/nomad-gpu/bin/nomad-gpu"
}

job "gpu-rescue" {
  group "main" {
    task "main" {
      # Add a constraint if some nodes with this driver lack the program.
      driver = "raw_exec"

      config {
        command = var.program
        args    = ["rescue"]
      }

      identity {
        env = true
      }

      env {
        NOMAD_ADDR = "unix://${NOMAD_SECRETS_DIR}/api.sock"
      }

      resources {
        cpu    = 100
        memory = 256
      }
    }
  }
}
