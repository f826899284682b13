"""NVIDIA GPUs for HashiCorp Nomad."""

# Nomad parses this too, and refuses to start on Python's ".devN" form.
__version__ = "0.3.0"
