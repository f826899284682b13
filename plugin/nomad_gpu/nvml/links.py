"""The queries for how a GPU is wired. What has been answered is not asked again."""

from collections import Counter
from collections.abc import Mapping

from msgspec.structs import replace

from nomad_gpu.gpu.records import Gpu
from nomad_gpu.nvml import describe, host, readings
from nomad_gpu.nvml.caller import Caller, Code
from nomad_gpu.nvml.protocol import PAIRWISE_CALL
from nomad_gpu.nvml.readings import Handle

_STATE_CALL = "nvmlDeviceGetNvLinkState"
_MOST_NVLINKS = 36
_NO_SUCH_LINK = (Code.INVALID_ARGUMENT, Code.NOT_SUPPORTED)
_REMOTE_GPU, _REMOTE_SWITCH = 0, 2
_FIELD_SWITCH_LINKS = 147
_NODE_SCOPE = 0


def wire(nvml: Caller, handle: Handle, gpu: Gpu, before: Gpu, peers: Mapping[str, Handle]) -> Gpu:
    """Add wiring to a description, asking only for what `before` lacks."""
    direct, switched, idle = before.nvlinks, before.nvswitch_links, before.idle_nvlinks
    # Links to a switch stay down until the fabric manager has started.
    if direct is None or any(nvml.ask(_STATE_CALL, handle, link) for link in idle):
        direct, switched, idle = _nvlinks(nvml, handle)
    own_failures = set(nvml.codes)
    levels = {
        uuid: level
        for uuid, peer in peers.items()
        if uuid != gpu.uuid and uuid not in before.pcie_levels
        if (level := nvml.ask(PAIRWISE_CALL, handle, peer)) is not None
    }
    nvml.codes = own_failures  # it may be the peer that is lost
    node = before.numa_node
    return replace(
        gpu,
        nvlinks=direct,
        nvswitch_links=switched,
        idle_nvlinks=idle,
        pcie_levels=before.pcie_levels | levels,
        numa_node=_numa_node(nvml, handle, gpu.pci_address) if node is None else node,
    )


def _nvlinks(
    nvml: Caller, handle: Handle
) -> tuple[dict[str, int] | None, int | None, tuple[int, ...]]:
    """Links to each other GPU's address, links to switches, and the ports that are down."""
    states = {}
    for link in range(_MOST_NVLINKS):
        states[link] = nvml.ask(_STATE_CALL, handle, link)
        if nvml.code and nvml.code not in _NO_SUCH_LINK:
            return None, None, ()
    idle = tuple(link for link, active in states.items() if active == 0)
    direct: Counter[str] = Counter()
    switched, unaddressed, untyped = 0, False, False
    for link in filter(states.get, states):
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
        return dict(direct), counted, idle
    return (None, None, ()) if unaddressed else (dict(direct), switched, idle)


def _numa_node(nvml: Caller, handle: Handle, pci_address: str | None) -> int | None:
    if pci_address and (node := host.numa_node(pci_address)) is not None:
        return node
    masks = nvml.ask("nvmlDeviceGetMemoryAffinity", handle, 1, _NODE_SCOPE)
    mask: int = masks[0] if masks else 0
    return mask.bit_length() - 1 if mask.bit_count() == 1 else None
