"""Sets and reads the driver's limits on cgroups' memory, in a child process and within a time."""

import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

from nomad_gpu import files
from nomad_gpu.nvml import limits_child
from nomad_gpu.nvml.library import CANDIDATES
from nomad_gpu.nvml.protocol import LimitFailure, LimitRequest

NO_LIMIT = limits_child.NO_LIMIT

_killed: list[subprocess.Popen[bytes]] = []  # children that were too slow, until they have gone


def exchange(
    requests: Sequence[LimitRequest], library: str | None, seconds: float
) -> list[int | LimitFailure]:
    """For each request, the hard limit that the driver reports afterwards, or what went wrong.

    `library` is the path of NVML, or None to search for it.
    """
    # A child that is stuck in the kernel outlives SIGKILL, and another would only join it.
    _killed[:] = [child for child in _killed if child.poll() is None]
    if _killed:
        return [LimitFailure("an earlier call of NVML still hangs", True)] * len(requests)
    command = [sys.executable, "-I", "-S", limits_child.__file__]
    command += (*([library] if library else CANDIDATES), "--")
    for cgroup, uuid, size in requests:
        command += (cgroup, uuid, "" if size is None else str(size))
    try:
        output, unanswered = _run(command, seconds)
    except OSError as error:
        output, unanswered = b"", f"no process can be started ({files.explain(error)})"
    lines = os.fsdecode(output).split("\n")[:-1]
    answers = [int(line) if line.isdecimal() else LimitFailure(line) for line in lines]
    return answers + [LimitFailure(unanswered, True)] * (len(requests) - len(answers))


def _run(command: list[str], seconds: float) -> tuple[bytes, str]:
    """The child's output, and the reason why any is missing. This never waits for it to die."""
    # An engine waits for whoever holds the guard's own descriptors, so the child gets none.
    nothing = subprocess.DEVNULL
    child = subprocess.Popen(
        command, stdin=nothing, stdout=subprocess.PIPE, stderr=nothing, cwd="/"
    )
    try:
        output, _ = child.communicate(timeout=seconds)
    except subprocess.TimeoutExpired as late:
        child.kill()
        with suppress(subprocess.TimeoutExpired):
            child.communicate(timeout=0.05)
        _killed.append(child)
        return late.output or b"", f"NVML took over {seconds:g} s"
    return output, f"the process that calls NVML ended with status {child.returncode}"
