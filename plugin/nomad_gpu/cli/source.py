"""Where a reporting command gets the node's status: the running plugin, or else NVML itself."""

from pathlib import Path

from nomad_gpu.errors import Error
from nomad_gpu.node import client, store
from nomad_gpu.node.status import Status
from nomad_gpu.settings import Settings

_PATIENCE = 60.0  # eight GPUs can take half of this to attach


def status(state_dir: Path, *, processes: bool = False) -> Status:
    try:
        return client.ask(state_dir, client.GetStatus(processes)).status
    except client.NotRunningError:
        pass
    if store.released(state_dir):
        raise Error(
            "the driver is released, and no plugin runs; start Nomad, then `nomad-gpu resume`"
        )
    from nomad_gpu.node.report import survey

    return survey(Settings(), _PATIENCE)


def require_gpus(found: Status) -> None:
    if not found.devices:
        slow = "the driver has not answered yet" if found.mode == "starting" else None
        raise Error(f"no GPUs: {found.problem or slow or 'none can be offered; see the log'}")
