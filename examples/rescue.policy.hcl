# The least that `nomad-gpu rescue` needs.
node {
  policy = "read"
}

namespace "*" {
  capabilities = ["read-job", "alloc-lifecycle"]
}
