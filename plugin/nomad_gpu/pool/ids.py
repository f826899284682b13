"""The IDs that Nomad knows devices by. No other module makes one, or takes one apart.

    UUID               a whole GPU, or a MIG device
    UUID::N            one replica of a device, or one GiB of a GPU's memory
    slot-N             whichever GPU Reserve chooses
    share-K::N         one GiB of whichever GPU the plugin chooses, in share group K
    UUID::slot         the GPU behind a slot
    UUID::share-K::N   that GiB, once its GPU is chosen

Only the ledger and the grants use the last two.

The guard loads this module, so it imports nothing.
"""

ALLOCATION_ID = "[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"  # as a regular expression
SLOT_STAT = "GPU UUID"  # the stat that names the GPU behind a slot

_SEPARATOR = "::"
_SLOT = "slot-"
_SHARE = "share-"


def device_ids(uuid: str, replicas: int) -> tuple[str, ...]:
    return (uuid,) if replicas == 1 else numbered_ids(uuid, replicas)


def numbered_ids(uuid: str, count: int) -> tuple[str, ...]:
    """The IDs for this many replicas of a device, or GiB of a GPU."""
    return tuple(f"{uuid}{_SEPARATOR}{number}" for number in range(count))


def uuid_of(device_id: str) -> str:
    """The UUID of the GPU or MIG device that an ID names. That of a slot or a share names none,
    and gives `slot-N` or `share-K`."""
    return device_id.partition(_SEPARATOR)[0]


def is_mig_device(uuid: str) -> bool:
    return uuid.startswith("MIG-")


def slot_id(number: int) -> str:
    return f"{_SLOT}{number}"


def slot_number(device_id: str) -> int | None:
    return _number_after(_SLOT, device_id)


def is_slot(device_id: str) -> bool:
    return slot_number(device_id) is not None


def share_id(number: int, gib_number: int) -> str:
    return f"{_SHARE}{number}{_SEPARATOR}{gib_number}"


def share_number(device_id: str) -> int | None:
    """The K of `share-K::N`."""
    return _number_after(_SHARE, uuid_of(device_id))


def is_share(device_id: str) -> bool:
    return share_number(device_id) is not None


def share_group_name(model: str, number: int) -> str:
    return f"{model} {_SHARE}{number}"


def model_of_share_group(name: str) -> str:
    return name.rpartition(" ")[0]


def names_gpus(target: str) -> bool:
    """Whether this side of a job's constraint or affinity has GPUs' IDs, which slots hide."""
    return target == "${device.ids}" or target.startswith("${device.attr.unique.island_")


def gpu_variable(device_id: str) -> str | None:
    """The variable of Reserve's response that names the GPU of a slot or a share. Nomad stores that
    response. None for an ID that names its own GPU."""
    if is_share(device_id):
        return f"NOMAD_GPU_SHARE_{share_number(device_id)}"
    return f"NOMAD_GPU_SLOT_{slot_number(device_id)}" if is_slot(device_id) else None


def behind_slot(uuid: str) -> str:
    """The stable ID of a GPU that is offered in a slot, whichever slot that is."""
    return f"{uuid}{_SEPARATOR}slot"


def stable_id(device_id: str, uuid: str) -> str:
    """An ID that always means the device with this UUID, as no slot's or share's own ID does."""
    if is_share(device_id):
        return f"{uuid}{_SEPARATOR}{device_id}"
    return behind_slot(uuid) if is_slot(device_id) else device_id


def description_with_uuid(uuid: str, description: str) -> str:
    """The health description of a slot or a share's ID, which begins with its GPU's UUID."""
    return f"{uuid}: {description}"


def uuid_in_description(description: str) -> str | None:
    """The UUID that `description_with_uuid` put in, if there is one."""
    uuid, separator, _ = description.partition(": ")
    return uuid if separator and " " not in uuid else None


def _number_after(prefix: str, text: str) -> int | None:
    digits = text.removeprefix(prefix)
    return int(digits) if digits != text and digits.isdecimal() and len(digits) < 5 else None
