"""Whether a task gets the driver's libraries."""

import re
from collections.abc import Iterator
from pathlib import Path

from nomad_gpu.agent.config import AgentConfig, Place
from nomad_gpu.doctor.facts.engines import EngineFacts
from nomad_gpu.doctor.facts.toolkit import ACCEPTS_VARIABLE, CONFIG, ToolkitFacts
from nomad_gpu.doctor.finding import Finding, failure, passed, warning
from nomad_gpu.gpu import selectors
from nomad_gpu.isolation.reservation import alias
from nomad_gpu.node.status import Status
from nomad_gpu.settings import Settings

_GENERATE = (
    "nvidia-ctk cdi generate --device-name-strategy=index --device-name-strategy=uuid "
    "--output=/var/run/cdi/nvidia.yaml"
)
_DEFAULT_CHROOT = ("/bin", "/etc", "/lib", "/lib32", "/lib64", "/sbin", "/usr")


def libraries(engines: EngineFacts, settings: Settings, status: Status | None) -> Iterator[Finding]:
    """Whether NVIDIA's toolkit would put the driver's libraries into a container."""
    guarded = _is_guarded(engines, settings.access)
    if not engines.nvidia_runtimes(guarded=guarded):
        if guarded and (engines.docker or engines.podman) and not engines.guard_problem:
            message = "the guard finds no nvidia-container-runtime, so containers get no libcuda"
            fix = f"Install NVIDIA's container toolkit, or name it in {engines.guard_file}."
            yield failure("toolkit-missing", message, fix)
        return
    toolkit, place = engines.toolkit, Place(str(CONFIG))
    if toolkit.config_problem:
        message = f"it cannot be read: {toolkit.config_problem}"
        yield failure("toolkit-config", message, "Correct it.", place=place)
    elif not toolkit.accepts_variable:
        message = "the toolkit ignores NVIDIA_VISIBLE_DEVICES, so containers get no libcuda"
        fix = f"Set `{ACCEPTS_VARIABLE} = true`. For isolation, use the guard."
        yield failure("toolkit-refuses", message, fix, place=place)
    elif not needs_cdi_files(engines, settings.access):
        yield passed("NVIDIA's runtime finds the driver by itself")
    elif status and status.devices:
        findings = [*_cdi_files(toolkit, status)]
        yield from findings or [passed("the CDI files are right for every device")]


def chroot(config: AgentConfig, uid: int, libcuda: Path | None) -> Iterator[Finding]:
    """Whether the chroot of `exec` tasks has libcuda. `uid` is the agent's.

    Nomad enables `exec` for every agent that runs as root, so this is only a warning unless a
    chroot_env shows that the driver is in use.
    """
    if libcuda and uid == 0 and config.allows_driver("exec"):
        directories = config.chroot_env or _DEFAULT_CHROOT
        if not any(libcuda.is_relative_to(Path(path).resolve()) for path in directories):
            yield (failure if config.chroot_env else warning)(
                "chroot-no-libraries",
                f"exec tasks get no libcuda, since their chroot lacks {libcuda.parent}",
                "Add that to the client's chroot_env, or put exec in driver.denylist.",
            )


def needs_cdi_files(engines: EngineFacts, access: str) -> bool:
    """Whether the toolkit looks some engine's GPU tasks up in CDI files. In the modes `auto` and
    `jit-cdi` it makes a specification for each container instead (internal/info/auto.go)."""
    runtimes = engines.nvidia_runtimes(guarded=_is_guarded(engines, access))
    toolkit = engines.toolkit
    return not toolkit.config_problem and any(_uses_cdi(each, toolkit.mode) for each in runtimes)


def _is_guarded(engines: EngineFacts, access: str) -> bool:
    return access == "guarded" or (access == "auto" and bool(engines.guarded))


def _uses_cdi(runtime: str, mode: str) -> bool:
    """The toolkit's programs that end in .cdi and .legacy override the mode in config.toml."""
    return runtime.endswith(".cdi") or (mode == "cdi" and not runtime.endswith(".legacy"))


def _cdi_files(toolkit: ToolkitFacts, status: Status) -> Iterator[Finding]:
    """One finding for each mistake in the CDI files, which names the devices that it breaks."""
    short = selectors.short(device.uuid for device in status.devices)
    minors = {gpu.uuid: gpu.minor for gpu in status.inventory.gpus}
    names_by_mistake: dict[str, list[str]] = {}
    for device in status.devices:
        name = alias(status.inventory.gpus) or device.uuid
        if mistake := cdi_mistake(toolkit, name, minors[device.gpu_uuid]):
            names_by_mistake.setdefault(mistake, []).append(short[device.uuid])
    for mistake, names in names_by_mistake.items():
        cause = mistake.replace("{}", ", ".join(names), 1)
        yield failure(
            "cdi-stale",
            f"{cause}, so containers that reserve them do not work",
            "Have one file only, written anew with UUID names:",
            _GENERATE,
        )


def cdi_mistake(toolkit: ToolkitFacts, name: str, minor: int | None) -> str | None:
    """What is wrong with a device's CDI entry, with `{}` where the devices are to be named."""
    if not (entry := toolkit.cdi_devices.get(name)):
        unreadable = toolkit.unreadable_cdi_files
        damaged = f" ({', '.join(unreadable)} cannot be read)" if unreadable else ""
        return "no CDI file names {}" + damaged
    gpu_nodes = {node for node in entry.nodes if re.fullmatch(r"/dev/nvidia\d+", node)}
    if entry.duplicate_in:
        return f"both {entry.duplicate_in} and {entry.file} name {{}}"
    if minor is not None and gpu_nodes != {f"/dev/nvidia{minor}"}:
        return f"{entry.file} has the wrong device node for {{}}"
    if entry.missing_files:
        return f"for {{}}, {entry.file} needs {entry.missing_files[0]}, which is gone"
    return None if entry.libcuda else f"{entry.file} has no libcuda for {{}}"
