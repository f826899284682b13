"""The checks below Nomad: the PCI bus, the kernel module, device nodes, NVML and GPU health."""

import shlex
from collections import defaultdict
from collections.abc import Iterator

from nomad_gpu.agent.config import PluginBlock
from nomad_gpu.doctor.facts.host import HostFacts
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
from nomad_gpu.gpu import selectors
from nomad_gpu.health import reasons
from nomad_gpu.health.reasons import OnReserve, Reason
from nomad_gpu.node.status import Status
from nomad_gpu.settings import DEFAULT_STATE_DIR

_OPEN_SOURCE_MODULES = {
    "nouveau": "nouveau",
    "nova": "nova_core",
    "NovaCore": "nova_core",
}  # by driver
_COMMON_NODES = {"/dev/nvidiactl", "/dev/nvidia-uvm"}  # every GPU needs these
_NO_DRIVER = "there is no NVIDIA driver to ask"
_FINDING_CODES = {  # by the code of the reason why NVML cannot be used
    reasons.NO_BINDING.code: "no-nvidia-support",
    reasons.NO_LIBRARY.code: "library-missing",
    reasons.BAD_LIBRARY.code: "library-missing",
    reasons.STUB_LIBRARY.code: "library-stub",
    reasons.NO_GPUS.code: "no-gpus",
    reasons.VERSION_MISMATCH.code: "version-mismatch",
    reasons.MODULE_NOT_LOADED.code: "module-not-loaded",
    reasons.INIT_FAILED.code: "no-permission",
}


def pci_bus(host: HostFacts, nvml: NvmlFacts) -> Iterator[Finding]:
    """Whether there are GPUs on the bus, and whether another driver has them."""
    if not host.pci_drivers:
        if host.platform or _serves_gpus(nvml):
            yield passed(
                f"none on the PCI bus, as is normal for {host.platform or 'built-in GPUs'}"
            )
        else:
            fix = "Check that it is seated and powered. A virtual machine needs it passed through."
            yield failure("no-card", "there is no NVIDIA GPU on the PCI bus", fix)
        return
    taken = {gpu: name for gpu, name in host.pci_drivers.items() if name and name != "nvidia"}
    report = failure if len(taken) == len(host.pci_drivers) else warning
    for driver in sorted(set(taken.values())):
        addresses = ", ".join(gpu for gpu, name in taken.items() if name == driver)
        if module := _OPEN_SOURCE_MODULES.get(driver):
            yield report(
                "nouveau",
                f"{driver} is bound to {addresses}, which keeps NVIDIA's driver out",
                "Install NVIDIA's driver, blacklist this one, rebuild the initramfs, and reboot:",
                f"echo 'blacklist {module}' > /etc/modprobe.d/blacklist-{module}.conf",
            )
        else:
            fix = "Unless it is meant for a virtual machine, unbind it and load NVIDIA's driver."
            yield report("other-driver", f"{driver} is bound to {addresses}", fix)
    unbound = [gpu for gpu, name in host.pci_drivers.items() if not name]
    if unbound and host.module_version and "nvidia" not in host.pci_drivers.values():
        # NVML has no GPU, so the check of the GPUs will not name these.
        yield _gpu_without_device(", ".join(unbound), reasons.NO_DRIVER, any_device=False)
    elif not taken:
        yield passed(f"{count(len(host.pci_drivers), 'NVIDIA GPU')} on the PCI bus")


def kernel_module(host: HostFacts, nvml: NvmlFacts) -> Iterator[Finding]:
    if host.module_version:
        yield passed(f"NVIDIA's kernel module {host.module_version} is loaded")
    elif host.platform == "WSL" or _serves_gpus(nvml):
        yield passed("the platform supplies the driver")
    else:
        yield failure(
            "module-not-loaded",
            "NVIDIA's kernel module is not loaded",
            "Install NVIDIA's driver, and load it. If that is refused, look in dmesg: Secure Boot "
            "rejects unsigned modules.",
            "modprobe nvidia",
        )


def device_nodes(host: HostFacts) -> Iterator[Finding]:
    """Whether the driver's nodes exist, and the agent's user may open them."""
    if host.platform:
        yield passed(f"{host.platform} has device nodes of its own")
        return
    if not host.module_version:
        yield unchecked(_NO_DRIVER)
        return
    findings = []
    if "/dev/nvidiactl" not in host.device_nodes:
        fix = "Have the driver make its nodes, now and at every boot:"
        findings.append(failure("no-device-nodes", "there is no /dev/nvidiactl", fix, "nvidia-smi"))
    if "/dev/nvidia-uvm" not in host.device_nodes:
        message = "there is no /dev/nvidia-uvm; Nomad will show GPUs, but CUDA will fail in tasks"
        fix = "Load nvidia_uvm and make its node, now and at every boot:"
        findings.append(failure("no-uvm", message, fix, "nvidia-modprobe -u -c 0"))
    if denied := set(host.denied_nodes):
        # An operator may well keep single GPUs from Nomad in this way.
        some_usable = not denied & _COMMON_NODES and set(host.device_nodes) - _COMMON_NODES - denied
        findings.append(
            (warning if some_usable else failure)(
                "no-permission",
                f"the user {host.user} may not open {', '.join(host.denied_nodes)}",
                "Add that user to the nodes' group and restart the agent, or open them to all "
                "(NVreg_DeviceFileMode=0666 makes that last):",
                shlex.join(["chmod", "a+rw", *host.denied_nodes]),
            )
        )
    yield from findings or [passed(f"the user {host.user} may open the device nodes")]


def nvml_library(host: HostFacts, nvml: NvmlFacts, seconds: float) -> Iterator[Finding]:
    """Whether NVML loads, and answers within `seconds`."""
    status = nvml.status
    if nvml.timed_out or (status and status.mode == "starting"):
        yield failure(
            "nvml-silent",
            "NVML has not answered yet" if status else f"NVML did not answer in {seconds:g} s",
            "A cold driver takes seconds for each GPU: try a longer --timeout, and run "
            "nvidia-persistenced. If it never answers, look in dmesg and reboot.",
        )
    elif not status:
        yield unchecked(str(nvml.not_asked))
    elif status.mode in ("disabled", "released"):
        yield unchecked(f"the plugin is {status.mode}, so the driver is left closed")
    elif status.mode == "unavailable" and (reason := status.nvml_problem):
        if reason == reasons.MODULE_NOT_LOADED and not host.module_version:
            yield unchecked(_NO_DRIVER)  # the check of the module has said so
        else:
            code = _FINDING_CODES.get(reason.code, "nvml-failed")
            yield failure(code, reason.what, sentence(reason.remedy))
    else:
        driver, gpus = status.inventory.driver, count(len(status.inventory.gpus), "GPU")
        source = "the running plugin" if nvml.from_plugin else "NVML"
        yield passed(f"{source} sees {gpus}, with driver {driver.version or 'N/A'}")


def plugin_version(nvml: NvmlFacts) -> Iterator[Finding]:
    """After an upgrade, the old plugin runs until the agent restarts."""
    if nvml.other_version:
        message = "the running plugin is of another version than this command"
        yield warning("restart-needed", message, "Restart the agent:", RESTART_AGENT)


def gpus(nvml: NvmlFacts, program: str, block: PluginBlock | None) -> Iterator[Finding]:
    """Whether there are devices to offer, and which of them are unhealthy or degraded."""
    status = nvml.status
    if nvml.released:
        command = [program, "resume"]
        if nvml.state_dir != DEFAULT_STATE_DIR:
            command += ["--state-dir", str(nvml.state_dir)]
        yield failure(
            "released",
            "the GPUs were withdrawn with `nomad-gpu release`",
            "When the work on the driver is done, and with the agent running:",
            shlex.join(command),
        )
        return
    if not status or status.mode not in ("serving", "all-ignored"):
        yield unchecked("NVML has shown no GPUs")
        return
    for key, entry in status.unmatched:
        message = f"{entry} in {key} matches no GPU, so it has no effect"
        yield warning("id-unmatched", message, "Correct it; `nomad-gpu list` has each GPU's UUID.")
    if findings := [*_health_reasons(status), *_gpus_without_devices(status)]:
        yield from findings
    elif status.devices:
        yield passed(f"{count(len(status.devices), 'device')} to offer, none unhealthy")
    else:
        fix = "Take the GPUs that Nomad should use out of ignored_gpu_ids, and restart the agent."
        place = block.places.get("ignored_gpu_ids") if block else None
        yield failure("all-ignored", "every GPU is in ignored_gpu_ids", fix, place=place)


def kernel_log(nvml: NvmlFacts) -> Iterator[Finding]:
    if nvml.status and (problem := nvml.status.kernel_log_problem):
        yield warning(
            "no-kernel-log",
            f"the plugin cannot read /dev/kmsg ({problem}), so it misses Xids that come while NVML "
            "hangs or is closed",
            "Give the agent's unit AmbientCapabilities=CAP_SYSLOG, and no ProtectKernelLogs. Its "
            "raw_exec tasks get that capability too.",
        )


def _health_reasons(status: Status) -> Iterator[Finding]:
    """One finding for each reason, which names all the devices that have it."""
    short = selectors.short(device.uuid for device in status.devices)
    names_by_reason = defaultdict[Reason, list[str]](list)
    for device in status.devices:
        for reason in (*device.reasons, *device.degraded):
            if reason.code != reasons.CDI_STALE.code or not reason.degrades:  # `toolkit` has it
                names_by_reason[reason].append(short[device.uuid])
    for index, reason in status.unidentified_gpus.items():
        names_by_reason[reason].append(f"GPU {index}")
    for reason, names in names_by_reason.items():
        message, fix = f"{', '.join(names)}: {reason.what}", sentence(reason.remedy)
        if reason.degrades:
            yield warning("gpu-degraded", message, fix)
        elif reason.code == reasons.CORDONED.code:
            yield warning("gpu-cordoned", message, fix)
        elif reason.code == reasons.IN_USE_OUTSIDE.code:
            yield warning("memory-taken", message, fix)
        elif reason.handling.on_reserve is OnReserve.SERVE:
            yield warning("gpu-changing", message, fix)
        else:
            yield failure("gpu-unhealthy", message, fix)


def _gpus_without_devices(status: Status) -> Iterator[Finding]:
    short = selectors.short(status.unoffered)
    for gpu, reason in status.unoffered.items():
        if reason.code != reasons.OTHER_DRIVER.code:  # the check of the bus has named that one
            yield _gpu_without_device(short[gpu], reason, any_device=bool(status.devices))


def _gpu_without_device(name: str, reason: Reason, *, any_device: bool) -> Finding:
    message, fix = f"{name}: {reason.what}", sentence(reason.remedy)
    if reason.code == reasons.NO_MIG_DEVICES.code:
        return (warning if any_device else failure)("no-slices", message, fix)
    return failure("card-missing", message, fix)


def _serves_gpus(nvml: NvmlFacts) -> bool:
    return bool(nvml.status and nvml.status.mode == "serving" and nvml.status.inventory.gpus)
