# For `nomad-gpu status` and `nomad-gpu why`.
node {
  policy = "read"
}

namespace "*" {
  capabilities = ["read-job"]
}
