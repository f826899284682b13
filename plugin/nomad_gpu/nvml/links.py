"""The queries for how a GPU is wired. Wiring does not change, so each is answered only once."""

from collections import Counter
from collections.abc import Mapping

from msgspec.structs import replace

from nomad_gpu.gpu.records import Gpu
from nomad_gpu.nvml import describe, host, readings
from nomad_gpu.nvml.caller import Caller, Code
from nomad_gpu.nvml.protocol import PAIRWISE_CALL
from nomad_gpu.nvml.readings import Handle

_MOST_NVLINKS = 36
_NO_SUCH_LINK = (Code.INVALID_ARGUMENT, Code.NOT_SUPPORTED)
_REMOTE_GPU, _REMOTE_SWITCH = 0, 2
_FIELD_SWITCH_LINKS = 147
_NODE_SCOPE = 0


def wire(nvml: Caller, handle: Handle, gpu: Gpu, before: Gpu, peers: Mapping[str, Handle]) -> Gpu:
    """Add wiring to a description, asking only for what `before` lacks."""
    direct, switched = before.nvlinks, before.nvswitch_links
    if direct is None:
        direct, switched = _nvlinks(nvml, handle)
    levels = {
        uuid: level
        for uuid, peer in peers.items()
        if uuid != gpu.uuid and uuid not in before.pcie_levels
        if (level := nvml.ask(PAIRWISE_CALL, handle, peer)) is not None
    }
    node = before.numa_node
    return replace(
        gpu,
        nvlinks=direct,
        nvswitch_links=switched,
        pcie_levels=before.pcie_levels | levels,
        numa_node=_numa_node(nvml, handle, gpu.pci_address) if node is None else node,
    )


def _nvlinks(nvml: Caller, handle: Handle) -> tuple[dict[str, int] | None, int | None]:
    """Links to each other GPU's address, and to switches."""
    direct: Counter[str] = Counter()
    switched, unaddressed, untyped = 0, False, False
    for link in range(_MOST_NVLINKS):
        active = nvml.ask("nvmlDeviceGetNvLinkState", handle, link)
        if active is None and nvml.code not in _NO_SUCH_LINK:
            return None, None
        if not active:
            continue
        remote = nvml.ask("nvmlDeviceGetNvLinkRemoteDeviceType", handle, link)
        if remote == _REMOTE_SWITCH:
            switched += 1
            continue
        address = describe.pci_address(nvml, "nvmlDeviceGetNvLinkRemotePciInfo", handle, link)
        if address:
            direct[address] += 1
        unaddressed |= not address
        untyped |= remote != _REMOTE_GPU
    # Old libraries lack the remote type, and a virtual machine may hide its switches.
    if untyped and (counted := readings.fields(nvml, handle, [_FIELD_SWITCH_LINKS])[0]):
        return dict(direct), counted
    return (None, None) if unaddressed else (dict(direct), switched)


def _numa_node(nvml: Caller, handle: Handle, pci_address: str | None) -> int | None:
    if pci_address and (node := host.numa_node(pci_address)) is not None:
        return node
    masks = nvml.ask("nvmlDeviceGetMemoryAffinity", handle, 1, _NODE_SCOPE)
    mask: int = masks[0] if masks else 0
    return mask.bit_length() - 1 if mask.bit_count() == 1 else None
