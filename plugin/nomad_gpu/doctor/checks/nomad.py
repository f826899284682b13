"""The checks of the agent, and of what the scheduler has learnt from it."""

from collections.abc import Iterator

from nomad_gpu.api.models import NomadNode
from nomad_gpu.api.transport import DeniedError, TlsError
from nomad_gpu.doctor.facts.nomad import NomadFacts
from nomad_gpu.doctor.facts.nvml import NvmlFacts
from nomad_gpu.doctor.finding import (
    RESTART_AGENT,
    Finding,
    count,
    failure,
    passed,
    sentence,
    unchecked,
    warning,
)
from nomad_gpu.errors import Error
from nomad_gpu.health import reasons
from nomad_gpu.node.status import DeviceStatus
from nomad_gpu.pool.groups import VENDOR
from nomad_gpu.pool.ids import is_share, is_slot, uuid_of
from nomad_gpu.settings import parse

_SET_TOKEN = "Set NOMAD_TOKEN to a token that has agent:read and node:read."
_SET_TLS = (
    "Set NOMAD_ADDR (https://), NOMAD_CACERT, NOMAD_CLIENT_CERT, NOMAD_CLIENT_KEY and "
    "NOMAD_TLS_SERVER_NAME as for the nomad command. sudo drops them unless given -E."
)
_SEE_ABOVE = "Fix the failures above."


def agent(nomad: NomadFacts, pid: int | None) -> Iterator[Finding]:
    """Whether this machine's agent answers. `pid` is its process, if one was found."""
    if nomad.agent_error:
        yield _no_answer(nomad.agent_error, nomad.address, pid)
    elif nomad.config:
        version = ".".join(map(str, nomad.config.version))
        yield passed(f"Nomad {version} answers at {nomad.address}")
    else:
        yield warning(
            "other-agent",
            f"another agent answers at {nomad.address}, so this one's config is read from files",
            "Unset NOMAD_ADDR, or set it to this agent's address.",
        )


def holders(nvml: NvmlFacts) -> Iterator[Finding]:
    """Whether the running plugin can tell which allocations hold its devices."""
    status = nvml.status
    if not status or not nvml.from_plugin or status.mode == "disabled":
        return
    if reason := status.holders_unknown:
        cost = "a GPU whose group or IDs change needs a drain"
        in_slots = any(is_slot(device.ids[0]) for device in status.devices)
        if in_slots or (status.slots_would_help and parse(status.config).chooses_placement):
            cost = f"no GPU is chosen for its links, and {cost}"
        message = f"holders are unknown, so {cost}: {reason.what}"
        yield warning("holders-unknown", message, sentence(reason.remedy))
    else:
        held = sum(bool(device.holders) for device in status.devices)
        yield passed(f"the agent's state file is read; {count(held, 'device')} held")


def placement(nvml: NvmlFacts) -> Iterator[Finding]:
    """Names the running jobs that Nomad would not place here as they are written."""
    for job in nvml.status.outdated_jobs if nvml.status else ():
        yield warning("job-must-change", f"{job.task} {job.what}", sentence(job.remedy))


def scheduler(nomad: NomadFacts, nvml: NvmlFacts, failed_earlier: bool) -> Iterator[Finding]:
    """Whether the servers would place GPU work here. If not, any earlier failure is the cause."""
    if isinstance(nomad.node_error, DeniedError):
        yield unchecked("the node may not be read", _SET_TOKEN)
    elif nomad.node_error:
        yield failure(
            "node-unknown",
            f"the servers do not tell of this node: {nomad.node_error}",
            "Check in the agent's log that it reaches its servers, and that they have a leader.",
        )
    elif not nomad.node:
        yield unchecked("no agent has told of this node")
    else:
        yield from _node_state(nomad.node)
        yield _node_devices(nomad.node, nvml, failed_earlier)


def _no_answer(error: Error, address: str, pid: int | None) -> Finding:
    if isinstance(error, DeniedError):
        message = f"the agent at {address} refuses to describe itself"
        return warning("agent-denied", message, _SET_TOKEN)
    message = f"no agent can be reached at {address}: {error}"
    if isinstance(error, TlsError):
        return failure("agent-tls", message, _SET_TLS)
    if pid:
        fix = f"One runs as process {pid}. Set NOMAD_ADDR to its address, or look in its log."
        return failure("agent-unreachable", message, fix)
    fix = "Start it, or set NOMAD_ADDR. If it stops again, `journalctl -u nomad` says why."
    return failure("agent-unreachable", message, fix, "systemctl start nomad")


def _node_state(node: NomadNode) -> Iterator[Finding]:
    if node.status != "ready":
        fix = "Check in the agent's log that it runs and reaches its servers."
        yield failure("node-not-ready", f"the node is {node.status}", fix)
    elif node.scheduling_eligibility != "eligible":
        yield warning(
            "node-ineligible",
            "the node is draining or ineligible, so it gets no new work",
            "When it is ready for work:",
            "nomad node drain -disable -self",
        )


def _node_devices(node: NomadNode, nvml: NvmlFacts, failed_earlier: bool) -> Finding:
    """Compares Nomad's devices with NVML's. A device counts once, however many IDs it has."""
    devices = nvml.status.devices if nvml.status else ()
    uuid_by_id = {device_id: device.uuid for device in devices for device_id in device.ids}
    instances = [
        (uuid_by_id.get(instance.id) or uuid_of(instance.id), instance)
        for group in node.groups
        if group.vendor == VENDOR
        for instance in group.instances or ()
        if not is_share(instance.id)
    ]
    expected, shown = {device.uuid for device in devices}, {uuid for uuid, _ in instances}
    if not shown or expected - shown:
        return _not_shown(len(expected), len(expected & shown), nvml.from_plugin, failed_earlier)
    healthy = {uuid for uuid, instance in instances if instance.healthy}
    healthy |= {device.uuid for device in devices if device.serves_shares and device.healthy}
    message = f"Nomad can schedule {len(healthy)} of {count(len(shown), 'device')} on this node"
    if healthy == shown:
        return passed(message)
    if shown - healthy <= {device.uuid for device in devices if _is_out_on_purpose(device)}:
        fix = "The others are cordoned, or return by themselves."
        return warning("gpus-changing", message, fix)
    unhealthy = next(instance for uuid, instance in instances if uuid not in healthy)
    fix = f"Its plugin says: {unhealthy.health_description or 'no reason is given'}"
    return failure("gpus-unschedulable", message, _SEE_ABOVE if failed_earlier else fix)


def _not_shown(expected: int, shown: int, plugin_runs: bool, failed_earlier: bool) -> Finding:
    message = "Nomad shows no GPU on this node"
    if expected:
        message = f"NVML shows {count(expected, 'device')}; Nomad has {shown}"
    if failed_earlier:
        return failure("gpus-not-shown", message, _SEE_ABOVE)
    if plugin_runs:
        fix = "Check in the agent's log that it reaches its servers."
        return failure("gpus-not-shown", message, fix)
    fix = "The agent loads plugins only when it starts. Restart it:"
    return failure("gpus-not-shown", message, fix, RESTART_AGENT)


def _is_out_on_purpose(device: DeviceStatus) -> bool:
    """Whether the device is unhealthy only because it is cordoned, or its listing is changing."""
    return bool(device.reasons) and all(
        reason.code == reasons.CORDONED.code
        or reason.handling.on_reserve is reasons.OnReserve.SERVE
        for reason in device.reasons
    )
