"""Which of NVIDIA's device nodes a task may open, and what it is given so that it can.

The guard loads this package for every container, so this file imports nothing.
"""

GRANT_PREFIX = "NOMAD_GPU_GRANT_"  # of the variables that carry tokens
GRANTS_FILE = "grants.json"  # in state_dir
LIMIT_SECONDS = 1.0  # the longest that a task's start waits for the driver's limit on its memory

MajorMinor = tuple[int, int]  # the number of a character device
