# Moves allocations off failed GPUs. It needs no stored token and no certificate:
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
