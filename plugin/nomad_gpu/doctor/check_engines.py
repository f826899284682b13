"""Whether containers get their GPUs, and only theirs."""

import json
import os
import shlex
from collections.abc import Iterator

from nomad_gpu.doctor.engines import Docker, Engines
from nomad_gpu.doctor.finding import Finding, failure, passed, unchecked, warning
from nomad_gpu.settings import Settings

_SET_ACCESS = 'Drain the node, and set `access = "guarded"`. This prints the whole set-up:'


def docker(engines: Engines, settings: Settings, program: str) -> Iterator[Finding]:
    found = engines.docker
    if not found:
        yield passed("Docker is not in use")
    elif found.trouble:
        fix = "Start Docker, or run this command as root."
        yield unchecked(f"Docker does not answer at {found.endpoint}: {found.trouble}", fix)
    else:
        check = _guarded if settings.access == "guarded" else _unguarded
        fine = "the guard" if settings.access == "guarded" else f'"{found.nvidia_runtime}"'
        yield from [*check(found, guide(program))] or [passed(f"GPU tasks run through {fine}")]


def podman(engines: Engines, settings: Settings, program: str) -> Iterator[Finding]:
    """Nomad's driver passes on a reservation's variables alone, so the runtime must act on them."""
    if not (found := engines.podman):
        return
    how, guarded = guide(program), settings.access == "guarded"
    if found.missing:
        message = f"Podman runs the guard from {found.missing[0]}, which cannot be run"
        yield failure("guard-missing", message, "Install the launcher again. This prints how:", how)
    elif guarded and not found.guarded:
        message = "Podman's runtime is not the guard, so its tasks get no GPU, or any"
        yield failure("guard-not-default", message, "This prints how:", how)
    elif found.guarded and not guarded:
        message = "Podman's runtime is the guard, but the plugin issues no grants for it"
        yield failure("guard-without-grants", message, _SET_ACCESS, how)
    elif not (guarded or found.is_nvidias or (found.has_hook and engines.toolkit.hook_works)):
        message = "Podman's runtime knows nothing of GPUs, so a task that reserves one gets none"
        yield failure("podman-no-gpu", message, "Set up the guard. This prints how:", how)
    elif guarded and found.volumes:
        message = "Podman jobs may mount the host's folders, and so go round the guard"
        yield warning(
            "podman-volumes", message, "Set `volumes { enabled = false }` for its driver."
        )
    else:
        yield passed(f"GPU tasks run through {'the guard' if guarded else 'the toolkit'}")


def isolation(engines: Engines, settings: Settings, program: str) -> Iterator[Finding]:
    if settings.access != "guarded":
        yield warning(
            "no-isolation",
            "any Docker or Podman job can take any GPU, whether it reserved one or not",
            "To enforce reservations, set up the guard. This prints how:",
            guide(program),
        )
        return
    found = []
    if engines.guard_problem:
        message = f"{engines.guard_file} makes the guard refuse GPU tasks: {engines.guard_problem}"
        found.append(failure("guard-config", message, "Correct the file."))
    elif os.path.normpath(engines.guard_state_dir) != os.path.normpath(settings.state_dir):
        message = f"the guard looks for grants in {engines.guard_state_dir}, where there are none"
        fix = f'Set `"state_dir": {json.dumps(str(settings.state_dir))}` in {engines.guard_file}.'
        found.append(failure("guard-state-dir", message, fix))
    yield from found or [passed("the plugin issues grants where the guard looks for them")]


def guide(program: str) -> str:
    return shlex.join([program, "install", "--guard"])


def _unguarded(found: Docker, how: str) -> Iterator[Finding]:
    name = found.nvidia_runtime
    if name not in found.runtimes or (found.nvidia_missing and name not in found.guarded):
        yield failure(
            "runtime-missing",
            f'Docker has no runtime "{name}", so every Docker task with a GPU fails',
            "Install NVIDIA's container toolkit and register it. The restart ends containers:",
            "nvidia-ctk runtime configure --runtime=docker"
            + ("" if name == "nvidia" else f" --nvidia-runtime-name={shlex.quote(name)}"),
            "systemctl restart docker",
        )
    elif name in found.guarded:
        message = f'Docker\'s "{name}" is the guard, but the plugin issues no grants for it'
        yield failure("guard-without-grants", message, _SET_ACCESS, how)
    if name not in found.allow_runtimes:
        yield failure(
            "runtime-not-allowed",
            f'allow_runtimes lacks "{name}", so every Docker task with a GPU fails',
            _allow([*found.allow_runtimes, name]),
            place=found.place,
        )


def _guarded(found: Docker, how: str) -> Iterator[Finding]:
    fix = "Change Docker's daemon.json and restart it. This prints how:"
    if not found.guarded:
        message = "the guard is not one of Docker's runtimes, so tasks do not get their GPUs"
        yield failure("runtime-missing", message, fix, how)
        return
    for path in found.missing:
        message = f"Docker runs the guard from {path}, which cannot be run"
        yield failure("guard-missing", message, "Install the launcher again. This prints how:", how)
    if found.default_runtime not in found.guarded:
        message = f'Docker\'s default runtime is "{found.default_runtime}", not the guard'
        yield failure("guard-not-default", message, fix, how)
    if ways := [n for n in found.allow_runtimes if n in found.runtimes and n not in found.guarded]:
        yield failure(
            "guard-bypass",
            f"allow_runtimes lets a job avoid the guard with {', '.join(map(json.dumps, ways))}",
            _allow(sorted(found.guarded)),
            place=found.place,
        )


def _allow(names: list[str]) -> str:
    setting = f"allow_runtimes = {json.dumps(names)}"
    return f'Set `{setting}` in the config of `plugin "docker"`, and restart the agent.'
