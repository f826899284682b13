"""A driver that limits memory, and a program that meets the limit."""

import sys

from nomad_gpu.sim import answers

GIB = 2**30
VERSION = "615.71.09"

# Its arguments are sizes in GiB. It prints the GPU's size, and whether each could be allocated.
PROGRAM = """
import ctypes, sys
cuda, size = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t
free, total = size(), size()
cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
codes = [cuda.cuMemAlloc_v2(ctypes.byref(size()), size(int(n) << 30)) for n in sys.argv[1:]]
print(total.value >> 30, *({0: "ok", 2: "out-of-memory"}[code] for code in codes))
"""


def upgrade(machine):
    with machine.edit() as spec:
        spec.driver_version = spec.library_version = VERSION
    return machine


def allocate(machine, gpu, *gib):
    """The command line of a CUDA program on this GPU."""
    variables = machine.environment() | {"CUDA_VISIBLE_DEVICES": machine.uuids[gpu]}
    program = [sys.executable, "-IS", "-c", PROGRAM, *map(str, gib)]
    return ["env", *map("=".join, variables.items()), *program]


def leave_behind(plugin, gpu, cgroup, gib):
    """Makes a cgroup that has an ended task's limit, as one at that task's address would."""
    plugin.sandbox.run(cgroup.mkdir, parents=True, exist_ok=True)
    name = (
        f"{answers.handle(plugin.machine.spec.gpus[gpu])}-{plugin.sandbox.run(cgroup.stat).st_ino}"
    )
    (plugin.machine.folder / "limits" / name).write_text(f"0 {gib * GIB} {cgroup}")
