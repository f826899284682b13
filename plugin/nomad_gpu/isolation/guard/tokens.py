"""Finds the devices that a task's tokens grant, or that are granted to it by name.

A token is bound to the first allocation that presents it, so a copy is of no use to another. The
bindings are kept in `bindings_dir`, which only root can write.
"""

import fcntl
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

from nomad_gpu import files
from nomad_gpu.errors import Error
from nomad_gpu.isolation import grants
from nomad_gpu.isolation.device_nodes import DeviceNumbers, GpuIdentity
from nomad_gpu.isolation.grants import Grants
from nomad_gpu.isolation.guard import activation, config

FILE = activation.BINDINGS_FILE
# After a reboot, Nomad may restart its tasks before a slow driver has shown the plugin its GPUs.
DISCOVERY_SECONDS = 30.0


class ResolvedTokens(NamedTuple):
    devices: dict[DeviceNumbers, GpuIdentity | None]  # each with the GPU that it is on
    rejections: list[str]  # for each variable that grants nothing, the reason
    has_unknown_token: bool  # some token has no grant at all, and no grant by name stands in
    memory_limits: dict[str, int | None]  # see `grants.memory_limits`


def is_granted_by_name(task: str, settings: config.GuardConfig) -> bool:
    """`task` is a `grants.task_key`. Most tasks have no GPU, and must start whatever is broken."""
    with suppress(OSError, ValueError):
        return task in grants.load(settings.state_dir).tasks
    return False


def resolve(
    tokens: Mapping[str, str], allocation: str, task: str, settings: config.GuardConfig
) -> ResolvedTokens:
    """Binds `tokens`, which are by their variables' names, and returns what the task is granted.

    If the plugin has yet to publish the numbers of a granted device, this waits for it.
    """
    deadline = time.monotonic() + DISCOVERY_SECONDS
    while True:
        current, by_token, rejections = _bind_and_save(tokens, allocation, settings)
        by_name = current.tasks.get(task, [])
        device_ids = sorted({*by_token, *by_name})
        if current.numbers.keys() >= set(device_ids):
            numbers = (current.numbers[device_id] for device_id in device_ids)
            devices = {device: current.identities.get(device.uuid) for device in numbers}
            unknown = any(_digest(token) not in current.device_ids for token in tokens.values())
            limits = grants.memory_limits(current, device_ids)
            return ResolvedTokens(devices, rejections, unknown and not by_name, limits)
        if time.monotonic() > deadline:
            raise Error(
                "the plugin does not see a GPU that this task reserved",
                "look at `nomad-gpu list` on the node, or run `nomad alloc stop` to get another",
            )
        time.sleep(0.25)


def invalidate(tokens: Mapping[str, str], settings: config.GuardConfig) -> None:
    """Binds the tokens to no real allocation. Left unbound, they would work for whoever copies."""
    _bind_and_save(tokens, "nobody", settings)


def _bind_and_save(
    tokens: Mapping[str, str], allocation: str, settings: config.GuardConfig
) -> tuple[Grants, list[str], list[str]]:
    """Returns the grants as they were read, the granted device IDs, and the rejections."""
    # Grants are read under the lock, or an old view could drop the binding of a new grant.
    with _locked(settings.bindings_dir):
        current = _read_grants(settings.state_dir)
        before = _read_bindings(settings.bindings_dir)
        after, device_ids, rejections = bind(tokens, allocation, current, before)
        if after != before:
            files.write_json(settings.bindings_dir, FILE, {"allocations": after})
    return current, device_ids, rejections


def bind(
    tokens: Mapping[str, str], allocation: str, current: Grants, bindings: Mapping[str, str]
) -> tuple[dict[str, str], list[str], list[str]]:
    """Binds each unbound token to this allocation. `bindings` has the owner of each token's digest.

    Returns the new bindings, without those whose grants have ended; the granted device IDs; and
    the reason for each token that grants nothing.
    """
    kept = {digest: owner for digest, owner in bindings.items() if digest in current.device_ids}
    device_ids, rejections = [], []
    for name, token in tokens.items():
        digest = _digest(token)
        if digest is None or digest not in current.device_ids:
            rejections.append(f"{name} is not a grant, or its grant was lost or has ended")
        elif kept.setdefault(digest, allocation) != allocation:
            rejections.append(f"{name} belongs to another allocation")
        else:
            device_ids += current.device_ids[digest]
    return kept, sorted(device_ids), rejections


def _digest(token: str) -> str | None:
    return grants.digest(token) if grants.is_token(token) else None


@contextmanager
def _locked(directory: str) -> Iterator[None]:
    """Holds the lock on the directory of bindings, having checked that only root can write it."""
    descriptor = None
    try:
        os.makedirs(directory, 0o700, exist_ok=True)  # noqa: PTH103
        descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        status = os.fstat(descriptor)
        if status.st_uid != 0 or status.st_mode & 0o022:
            raise ValueError("others than root may write there")
        # Whoever could open the directory could hold its lock, and so stop every GPU task.
        if status.st_mode & 0o055:
            os.fchmod(descriptor, 0o700)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    except (OSError, ValueError) as error:
        raise Error(
            f"cannot keep {FILE} in {directory} ({files.explain(error)}), so GPU tasks are refused",
            "bindings_dir must be a real directory, with free space, that only root can write",
        ) from None
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _read_grants(state_dir: str) -> Grants:
    try:
        return grants.load(state_dir)
    except (OSError, ValueError) as error:
        raise Error(
            f"cannot read {state_dir}/{grants.FILE} ({files.explain(error)}), "
            "so GPU tasks are refused",
            f'"state_dir" in {config.path()} must be the same as the plugin\'s',
        ) from None


def _read_bindings(directory: str) -> dict[str, str]:
    try:
        bindings = files.read_json(directory, FILE).get("allocations")
        if not isinstance(bindings, dict):
            raise ValueError("its allocations are malformed")
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise Error(
            f"cannot read {directory}/{FILE} ({files.explain(error)}), so GPU tasks are refused",
            "delete it, and each grant binds to the next allocation that uses it",
        ) from None
    return bindings
