"""Reads GPUs through NVML, NVIDIA's management library, without ever loading it into the plugin.

A call of NVML can hang or crash, so a child process makes them all. `worker/` runs in that child.
The modules here run in the plugin, and start, watch and replace the child.

`limits.py` has a short-lived child of its own, because the guard uses it too.
"""
