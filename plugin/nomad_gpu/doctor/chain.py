"""Puts the checks in order, from the kernel to the scheduler."""

from collections.abc import Iterable

from msgspec.structs import replace

from nomad_gpu.doctor import (
    check_driver,
    check_engines,
    check_memory,
    check_nomad,
    check_plugin,
    check_toolkit,
)
from nomad_gpu.doctor.check_plugin import Advice
from nomad_gpu.doctor.facts import Facts, Installation
from nomad_gpu.doctor.finding import Finding, explained, unchecked, warning
from nomad_gpu.install.plan import NIXOS_GUARD

Chain = dict[str, list[Finding]]

_NIXOS_DRIVER = 'Add "nvidia" to services.xserver.videoDrivers, even without X; rebuild and reboot.'
_NIXOS_TOOLKIT = (
    "Use the module, with a driver and hardware.nvidia-container-toolkit.enable = true."
)
_NIXOS_FIXES = {
    "nouveau": _NIXOS_DRIVER,
    "no-uvm": "Run `modprobe nvidia_uvm`. The module does so at boot.",
    "no-kernel-log": "Set services.nomad.nvidia.readKernelLog, if raw_exec tasks may read it too.",
    "cdi-stale": "Run `systemctl restart nvidia-container-toolkit-cdi-generator`.",
    "runtime-missing": _NIXOS_TOOLKIT,
    "toolkit-missing": _NIXOS_TOOLKIT,
    "podman-no-gpu": f"Drain the node, set {NIXOS_GUARD}, and rebuild.",
    "module-not-loaded": _NIXOS_DRIVER,
    "library-missing": f"{_NIXOS_DRIVER} Leave hardware.graphics.enable unset.",
}


def judge(facts: Facts, advice: Advice, seconds: float) -> Chain:
    """The findings for each link."""
    host, nvml, settings = facts.host, facts.nvml, facts.current.settings
    launch = facts.setup.launch
    chain = {
        "card": [*check_driver.cards(host, nvml)],
        "module": [*check_driver.module(host, nvml)],
        "devices": [*check_driver.nodes(host)],
        "nvml": [*check_driver.nvml_library(host, nvml, seconds)],
        **_files(facts, advice),
        "gpus": [_placed(one, facts) for one in check_driver.gpus(nvml, advice.program)],
        "xids": [*check_driver.kernel_log(nvml)],
        "agent": [*check_nomad.agent(facts.nomad, launch.pid if launch else None)],
    }
    broken = any(map(failed, chain.values()))
    chain |= {
        "scheduler": [*check_nomad.scheduler(facts.nomad, nvml, broken)],
        "holders": [*check_nomad.holders(nvml)],
        "placement": [*check_nomad.placement(nvml)],
        "memory": [*check_memory.limits(nvml)],
        "docker": [*check_engines.docker(facts.engines, settings, advice.program)],
        "podman": [*check_engines.podman(facts.engines, settings, advice.program)],
        "toolkit": [*check_toolkit.toolkit(facts.engines, settings, nvml.status)],
        "exec": [*check_toolkit.chroot(facts.current.config, facts.user.uid, host.libraries)],
        "isolation": [*check_engines.isolation(facts.engines, settings, advice.program)],
    }
    if advice.install:
        return chain
    guide = check_engines.guide(advice.program)
    return {link: [_on_nixos(one, guide) for one in found] for link, found in chain.items()}


def failed(findings: Iterable[Finding]) -> bool:
    return any(finding.level == "fail" for finding in findings)


def _on_nixos(finding: Finding, guide: str) -> Finding:
    """There, options take the place of commands that write to /etc."""
    fix = _NIXOS_FIXES.get(finding.code)
    if guide in finding.commands:
        fix = f"Drain the node, set {NIXOS_GUARD}, and rebuild."
    return replace(finding, fix=fix, commands=()) if fix else finding


def _files(facts: Facts, advice: Advice) -> Chain:
    if facts.not_found:
        unknown = [unchecked("the agent's config is not known")]
        found = explained("no-config", facts.not_found, "Name it with --config.")
        return {"config": [found], "plugin": unknown, "settings": unknown}
    chain = _installation(facts.current, facts, advice)
    if facts.pending:
        written = _installation(facts.pending, facts, advice)
        chain = {link: _until_restart(chain[link], written[link]) for link in chain}
        message = "the config has changed since the agent started"
        chain["config"].append(
            warning("restart-needed", message, "Restart it:", check_nomad.RESTART)
        )
    problems = [*check_plugin.problems(facts.setup.config, running=facts.nomad.config is not None)]
    chain["config"] = problems + [f for f in chain["config"] if f.level != "pass" or not problems]
    return chain


def _installation(installation: Installation, facts: Facts, advice: Advice) -> Chain:
    return {
        "config": [*check_plugin.client(installation)],
        "plugin": [*check_plugin.plugin_folder(installation, facts.user.name, advice)],
        "settings": [*check_plugin.block(installation, advice)],
    }


def _until_restart(running: list[Finding], written: list[Finding]) -> list[Finding]:
    """Neither asks for what has been done, nor keeps quiet about what a restart would break."""
    before, after = ({one.code for one in each} for each in (running, written))
    mended = "The files are already mended. Restart the agent:"
    return [
        replace(one, fix=mended, commands=(check_nomad.RESTART,), place=None)
        if one.level == "fail" and one.code not in after
        else one
        for one in running
    ] + [
        replace(one, level="warn", message=f"after a restart: {one.message}")
        for one in written
        if one.level == "fail" and one.code not in before
    ]


def _placed(finding: Finding, facts: Facts) -> Finding:
    block = facts.current.choice.block
    if finding.code == "all-ignored" and block:
        return replace(finding, place=block.places.get("ignored_gpu_ids"))
    return finding
