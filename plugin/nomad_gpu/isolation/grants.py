"""Grants: the plugin writes them in Reserve, and the guard reads them when a container starts.

A grant names devices by ID, and outlives a reboot. The driver's numbers for them do not, so those
are kept in a table of their own, which counts only in the boot that wrote it.

A task shows its grant by a token from Reserve. A task that reserved before the guard was set up has
no token, so each task that holds devices also has a grant under its own name.
"""

import os
import re
from collections.abc import Collection, Mapping
from hashlib import sha256
from typing import Any, NamedTuple

from nomad_gpu import files
from nomad_gpu.isolation import GRANT_PREFIX, GRANTS_FILE
from nomad_gpu.isolation.device_nodes import DeviceNumbers, GpuIdentity
from nomad_gpu.pool.ids import uuid_of

FILE = GRANTS_FILE
MOST_ABSENT = 256  # grants that are kept for devices which are not offered now

_TOKEN_BYTES = 32
# These reach NVIDIA's runtime, to which a comma, "all" or a CDI name would mean more GPUs.
_UUID = re.compile("[A-Za-z0-9]+(-[A-Za-z0-9]+)+(/[0-9]+/[0-9]+)?")


class Grants(NamedTuple):
    device_ids: dict[str, list[str]]  # by the token's digest, so the file gives no token away
    numbers: dict[str, DeviceNumbers]  # by stable ID
    identities: Mapping[str, GpuIdentity] = {}  # by the device's UUID. 0.1.0 wrote none
    tasks: Mapping[str, list[str]] = {}  # device IDs, by `task_key`. 0.2.0 wrote none
    # In bytes, of the IDs whose memory the driver is to limit. None is for a whole GPU that serves
    # shares at other times, where a task must be rid of any limit that those have left behind.
    sizes: Mapping[str, int | None] = {}


def new_token() -> str:
    return os.urandom(_TOKEN_BYTES).hex()


def is_token(text: str) -> bool:
    return len(text) == 2 * _TOKEN_BYTES and set(text) <= set("0123456789abcdef")


def digest(token: str) -> str:
    return sha256(token.encode()).hexdigest()


def variable(token: str) -> str:
    """The variable that carries a token. Each grant has its own, because of two `device` blocks
    that set one variable, the last would win."""
    return GRANT_PREFIX + digest(token)[:12].upper()


def issue(grants: Grants, token: str, device_ids: Collection[str]) -> Grants:
    """Adds a grant for these IDs, and revokes every older grant that has one of them.

    Even where holders are unknown, Nomad's reserving a device again shows that the last task on it
    has ended. A device that is not offered now may be back in a moment, so its grant stays.
    """
    kept = without(grants.device_ids, device_ids)
    absent = [key for key, held in kept.items() if not grants.numbers.keys() >= set(held)]
    for oldest in absent[:-MOST_ABSENT]:
        del kept[oldest]
    return grants._replace(
        device_ids=kept | {digest(token): sorted(device_ids)},
        tasks=without(grants.tasks, device_ids),
    )


def without(granted: Mapping[str, list[str]], device_ids: Collection[str]) -> dict[str, list[str]]:
    """The grants that have none of these IDs."""
    ids, uuids = set(device_ids), set(map(uuid_of, device_ids))
    return {
        key: held
        for key, held in granted.items()
        # The same ID, or the same GPU: whole then and shared now, or the other way round.
        if not any(old in ids or old in uuids or uuid_of(old) in ids for old in held)
    }


def task_key(allocation_id: str, task: str) -> str:
    return f"{allocation_id}/{task}"


def memory_limits(grants: Grants, device_ids: Collection[str]) -> dict[str, int | None]:
    """By UUID, the bytes that these IDs add up to, on each GPU where all of them are in `sizes`."""
    by_gpu: dict[str, list[str]] = {}
    for device_id in device_ids:
        by_gpu.setdefault(grants.numbers[device_id].uuid, []).append(device_id)
    limits: dict[str, int | None] = {}
    for uuid, ids in by_gpu.items():
        if grants.sizes.keys() >= set(ids):
            sizes = [grants.sizes[key] for key in ids]
            limits[uuid] = None if None in sizes else sum(filter(None, sizes))
    return limits


def only_held(device_ids: dict[str, list[str]], held: set[str] | None) -> dict[str, list[str]]:
    """The grants that still have a held ID. With holders unknown, that is all of them."""
    return {key: ids for key, ids in device_ids.items() if held is None or held.intersection(ids)}


def load(state_dir: str) -> Grants:
    """Raises OSError or ValueError."""
    return decode(files.read_json(state_dir, FILE), files.boot_id())


def encode(grants: Grants) -> dict[str, Any]:
    """What the file is to hold. Raises OSError."""
    content = {"grants": grants.device_ids, "boot_id": files.boot_id(), "devices": grants.numbers}
    return content | {"cards": grants.identities, "tasks": grants.tasks, "sizes": grants.sizes}


def decode(content: Mapping[str, Any], boot_id: str) -> Grants:
    """Checks every value, because the guard is root and the agent's user can write the file."""
    device_ids, devices = content.get("grants"), content.get("devices")
    tasks = content.get("tasks", {})
    if not (isinstance(device_ids, dict) and all(map(_are_ids, device_ids.values()))):
        raise ValueError("its grants are malformed")
    if not (isinstance(tasks, dict) and all(map(_are_ids, tasks.values()))):
        raise ValueError("its tasks are malformed")
    if not (isinstance(devices, dict) and all(map(_are_numbers, devices.values()))):
        raise ValueError("its devices are malformed")
    identities = content.get("cards", {})
    if not (isinstance(identities, dict) and all(map(_is_identity, identities.values()))):
        raise ValueError("its GPUs are malformed")
    sizes = content.get("sizes", {})
    if not (isinstance(sizes, dict) and all(map(_is_size, sizes.values()))):
        raise ValueError("its sizes are malformed")
    if content.get("boot_id") != boot_id:
        return Grants(device_ids, {}, {}, tasks)
    numbers = {key: DeviceNumbers(*fields) for key, fields in devices.items()}
    gpus = {key: GpuIdentity(*fields) for key, fields in identities.items()}
    return Grants(device_ids, numbers, gpus, tasks, sizes)


def _are_ids(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, str) for item in value)


def _are_numbers(value: object) -> bool:
    if not isinstance(value, list) or len(value) != len(DeviceNumbers._fields):
        return False
    uuid, *numbers = value
    return (
        isinstance(uuid, str)
        and bool(_UUID.fullmatch(uuid))
        and all(number is None or (type(number) is int and number >= 0) for number in numbers)
    )


def _is_size(value: object) -> bool:
    return value is None or (type(value) is int and 0 < value < 2**40)


def _is_identity(value: object) -> bool:
    match value:
        case [str(), str() | None, "0" | None]:
            return True
    return False
