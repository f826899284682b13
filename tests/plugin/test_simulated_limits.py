"""The simulator's limits on a cgroup's memory, through unmodified pynvml and on real cgroups."""

import os
import subprocess
import sys
import textwrap

import pynvml
import pytest

from tests.support import driver_limits

pytestmark = pytest.mark.skipif(
    not hasattr(pynvml, "nvmlDeviceSetMemoryLimits_v1"), reason="this pynvml lacks the calls"
)

PRELUDE = """
import ctypes, os, sys
from pynvml import *
GIB, ROOT = 2**30, "/sys/fs/cgroup"
nvmlInit()
gpu = nvmlDeviceGetHandleByIndex(0)
os.environ["CUDA_VISIBLE_DEVICES"] = nvmlDeviceGetUUID(gpu)
os.makedirs(f"{ROOT}/a/b")
for parent in (ROOT, f"{ROOT}/a"):
    for name in {"misc", "dmem"} & {*open(f"{parent}/cgroup.controllers").read().split()}:
        open(f"{parent}/cgroup.subtree_control", "w").write(f"+{name}")
def code(function, *arguments):
    try:
        function(*arguments)
    except NVMLError as error:
        return error.value
    return 0
def limit(cgroup, hard, soft=0, device=gpu):
    wanted = c_nvmlSetMemoryLimits_v1_t(f"{ROOT}/{cgroup}".encode(), soft, hard)
    return code(nvmlDeviceSetMemoryLimits_v1, device, wanted)
def read(cgroup):
    found = c_nvmlGetMemoryLimits_v1_t(f"{ROOT}/{cgroup}".encode())
    failure = code(nvmlDeviceGetMemoryLimits_v1, gpu, found)
    return failure or (found.hardLimit // GIB, found.currentUsed // GIB)
def enter(cgroup):
    open(f"{ROOT}/{cgroup}/cgroup.procs", "w").write("0")
def allocate(gib):
    size = ctypes.c_size_t
    return ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2(ctypes.byref(size()), size(gib * GIB))
def size():
    memory = nvmlDeviceGetMemoryInfo(gpu, nvmlMemory_v2)
    return memory.total // GIB, memory.free // GIB
"""


@pytest.fixture
def run(simulate, sandbox_for):
    """Runs a script of assertions."""

    def run_script(script, profile="h200", backend="misc", *, new_driver=True):
        machine = simulate(profile)
        if new_driver:
            driver_limits.upgrade(machine)
        with machine.edit() as spec:
            spec.memory_limits = backend
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
        options = {"env": os.environ | machine.environment(), "capture_output": True, "text": True}
        done = sandbox_for(machine, cgroups="v2").run(subprocess.run, command, **options)
        assert not done.returncode, done.stderr

    return run_script


def test_the_errors_of_the_header(run):
    run("""
        assert limit("a", GIB, soft=2 * GIB) == limit("a", 141 * GIB) == NVML_ERROR_INVALID_ARGUMENT
        assert limit("gone", GIB) == read("gone") == NVML_ERROR_OPERATING_SYSTEM
        assert limit("", GIB) == read("a") == NVML_ERROR_NOT_SUPPORTED
        assert limit("a/b", GIB) == 0
        os.rmdir(f"{ROOT}/a/b"), os.mkdir(f"{ROOT}/a/b")
        assert read("a/b") == NVML_ERROR_NOT_SUPPORTED
        assert limit("a", 3 * GIB) == 0
        os.setuid(65534)
        assert (limit("a", GIB), read("a")) == (NVML_ERROR_NO_PERMISSION, (3, 0))
    """)


def test_under_misc_the_nearest_limit_is_the_size_of_the_gpu(run):
    run("""
        enter("a/b")
        assert (size(), allocate(9)) == ((140, 139), 0)
        limit("a", 4 * GIB)
        assert (size(), allocate(3), allocate(2), size()) == ((4, 4), 0, 2, (4, 1))
        assert read("a/b") == (4, 3)
        assert limit("a", 2 * GIB) != 0
        limit("a/b", 8 * GIB)
        if not os.fork():
            os._exit(allocate(8))
        assert (os.wait()[1], size()) == (0, (8, 8))
        limit("a/b", NVML_DEVICE_MEMORY_LIMIT_MAX)
        assert size() == (140, 139)
    """)


def test_under_dmem_a_parents_limit_binds_but_is_not_reported(run):
    script = """
        enter("a/b")
        limit("a", 4 * GIB)
        assert (size(), read("a/b"), allocate(5)) == ((140, 139), NVML_ERROR_NOT_FOUND, 2)
        limit("a/b", 8 * GIB)
        assert (size(), allocate(5), allocate(4)) == ((8, 8), 2, 0)
    """
    run(script, backend="dmem")


def test_where_there_are_no_limits(run):
    run("assert limit('a', GIB) == NVML_ERROR_FUNCTION_NOT_FOUND", new_driver=False)
    run("assert limit('a', GIB) == NVML_ERROR_NOT_SUPPORTED", backend="off")
    run("assert limit('a', GIB) == NVML_ERROR_NOT_SUPPORTED", "a100-mig")
