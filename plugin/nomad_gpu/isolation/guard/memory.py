"""Sets the driver's limit on a container that has been created, and has yet to run its program."""

# ruff: noqa: PTH123
from collections.abc import Mapping

from nomad_gpu.isolation import LIMIT_SECONDS, driver_limits
from nomad_gpu.isolation.guard.runc_args import RuncArgs
from nomad_gpu.nvml.protocol import LimitRequest


def limit(args: RuncArgs, bytes_by_uuid: Mapping[str, int | None]) -> str | None:
    """Gives the reason if some limit is not in force. Raises OSError or ValueError."""
    if not args.pid_file:
        return "the engine asked for no --pid-file"
    with open(args.pid_file) as file:
        pid = int(file.read())
    with open(f"/proc/{pid}/cgroup") as file:
        cgroup = next((line[3:-1] for line in file if line.startswith("0::")), "")
    # Under Podman's --cgroups=disabled it is the engine's, and a limit would bind other containers.
    if args.container_id not in cgroup:
        return "the container has no cgroup of its own"
    every = [LimitRequest(f"/sys/fs/cgroup{cgroup}", *each) for each in bytes_by_uuid.items()]
    # The plugin's nvml_library is not used: the agent's user could choose what root loads.
    driver_limits.clear([each for each in every if not each.hard_bytes], None, LIMIT_SECONDS)
    failures = driver_limits.hold([each for each in every if each.hard_bytes], None, LIMIT_SECONDS)
    return next((failure.what for failure in failures if failure), None)
