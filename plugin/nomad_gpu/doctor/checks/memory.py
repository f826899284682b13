"""Whether tasks can be held to the GPU memory that they reserve."""

from collections import Counter
from collections.abc import Iterator

from nomad_gpu.doctor.facts.nvml import NvmlFacts
from nomad_gpu.doctor.finding import Finding, count, passed, sentence, warning
from nomad_gpu.gpu import selectors
from nomad_gpu.gpu.model import MIB
from nomad_gpu.node.snapshot import DriverLimits
from nomad_gpu.pool.memory import MemoryUsage
from nomad_gpu.tasks import problems


def limits(nvml: NvmlFacts) -> Iterator[Finding]:
    """Says nothing unless some GPU is offered by the GiB."""
    if not (status := nvml.status):
        return
    usages = {d.uuid: usage for d in status.devices if (usage := d.memory_account) and usage.units}
    if status.driver_limits and (usages or status.config.get("memory_on_demand")):
        yield from _in_force(status.driver_limits)
    if not usages:
        return
    findings, short = [], selectors.short(usages)
    kills = status.config.get("memory_overrun") != "warn"
    only_stops_kills = (problems.MAY_NOT_KILL.code, problems.NO_PIDFD.code)
    if (reason := status.limits_problem) and (kills or reason.code not in only_stops_kills):
        message = f"no task is held to the GPU memory that it reserved: {reason.what}"
        findings.append(warning("limits-not-kept", message, sentence(reason.remedy)))
    for uuid, usage in usages.items():
        findings += _usage(short[uuid], usage, kills)
    if any(share.used_bytes for usage in usages.values() for share in usage.shares):
        outcome = f"tasks that overrun are {'killed' if kills else 'reported'}"
    else:
        outcome = "no task uses memory now, so the limits could not be checked"
    yield from findings or [passed(f"{count(len(usages), 'GPU')} by the GiB; {outcome}")]


def _in_force(driver: DriverLimits) -> Iterator[Finding]:
    """Whose limit applies. These all pass, since the plugin's own is enough."""
    if driver.problem:
        yield passed(f"the driver does not limit a task's GPU memory, since {driver.problem}")
    elif not driver.tasks:
        yield passed(
            "the driver will be asked to limit the GPU memory of guarded containers and confined "
            "raw_exec tasks; none runs now, so that is not proven"
        )
    reasons = Counter(driver.tasks.values())
    if held := reasons.pop(None, 0):
        yield passed(f"the driver limits the GPU memory of {count(held, 'task')}")
    for why, number in reasons.items():
        yield passed(f"only the plugin limits the GPU memory of {count(number, 'task')}: {why}")


def _usage(gpu: str, usage: MemoryUsage, kills: bool) -> Iterator[Finding]:
    if not usage.measured:
        message = f"{gpu}: the driver gives no true figure for what each process uses"
        yield warning("limits-not-kept", message, "Look in the agent's log. WSL never does.")
    if usage.unlisted_bytes:
        message = (
            f"{gpu}: {usage.unlisted_bytes // MIB} MiB are in use by no process that the driver "
            "lists, so no limit applies to them"
        )
        fix = "Compare with `nvidia-smi` on the host. The agent must see every process in /proc."
        yield warning("limits-not-kept", message, fix)
    overruns = {overrun.holder: overrun for overrun in usage.overruns if overrun.spared}
    for share in usage.shares if kills else ():
        if overrun := overruns.get(share.holder):
            message = f"used more than it reserved, and was not killed: {overrun.spared}"
        elif share.spared:
            message = f"would not be killed for using more than it reserved: {share.spared}"
        else:
            continue
        fix = "Fix that, or stop the allocation."
        yield warning("limits-not-kept", f"{share.holder} {message}", fix)
    if unreserved := (usage.others_bytes or 0) - usage.unlisted_bytes:
        message = f"{gpu}: processes with no reservation use {unreserved // MIB} MiB"
        fix = "Tasks may not get all that they reserve. `nvidia-smi` shows the processes."
        yield warning("memory-taken", message, fix)
