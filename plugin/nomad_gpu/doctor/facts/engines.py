"""Looks at Docker and Podman as Nomad's drivers would use them, and at the guard's settings."""

import json
import os
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from nomad_gpu import executables, files
from nomad_gpu.agent import docker, drivers, podman, sockets, users
from nomad_gpu.agent.config import AgentConfig, Place, PluginBlock
from nomad_gpu.doctor.facts import toolkit
from nomad_gpu.doctor.facts.toolkit import ToolkitFacts
from nomad_gpu.errors import Error, NotFoundError
from nomad_gpu.install import json_text, launchers, running_jobs
from nomad_gpu.install.runtimes import NVIDIA_RUNTIME
from nomad_gpu.isolation.guard import activation
from nomad_gpu.isolation.guard import config as guard_config

_NVIDIA_HOOK = b"nvidia-container-"


class DockerFacts(Struct, frozen=True):
    # From the agent's config.
    endpoint: str
    nvidia_runtime: str  # the name of the runtime that the driver uses for GPU tasks
    allow_runtimes: tuple[str, ...]
    place: Place | None = None  # of allow_runtimes, or of the block that lacks it
    # From the daemon.
    error: str | None = None  # why it did not answer
    default_runtime: str = ""
    runtimes: tuple[str, ...] = ()
    guard_runtimes: tuple[str, ...] = ()  # the runtimes that are the guard
    missing_programs: tuple[str, ...] = ()  # the paths of launchers or guards that cannot be run
    nvidia_path: str = ""  # the program of `nvidia_runtime`
    nvidia_missing: bool = False  # that program does not exist


class PodmanFacts(Struct, frozen=True):
    runtime: str  # its path, as the running service has it, or else as it is configured
    runs_guard: bool
    missing_programs: tuple[str, ...]  # the paths of launchers or guards that cannot be run
    has_hook: bool  # NVIDIA's OCI hook is installed, which works in the toolkit's legacy mode
    volumes: bool  # jobs may mount the host's directories
    guard_configured: bool = False  # the service will run the guard after its next start
    config_problem: str | None = None  # why a file of containers.conf cannot be read
    error: str | None = None  # why a service that listens did not answer

    @property
    def runs_nvidia_runtime(self) -> bool:
        return Path(self.runtime).name.startswith(NVIDIA_RUNTIME)


class EngineFacts(Struct, frozen=True):
    docker: DockerFacts | None  # None if it is not in use, or has no socket
    podman: PodmanFacts | None  # None if it is not in use
    guard_file: str  # the path of the guard's settings
    guard_problem: str | None  # what is wrong with those
    guard_state_dir: Path
    guard_nvidia: str | None  # the runtime that the guard hands GPU tasks to
    toolkit: ToolkitFacts
    guard_in_force: bool = True  # it has seen grants, and no longer passes every task on
    docker_installed: bool = False  # and its driver is allowed
    docker_conflict: str | None = None  # a flag and a key with which Docker's unit cannot start
    harmed_tasks: tuple[str, ...] = ()  # running ones, that the guard harms at their next start

    @property
    def guarded(self) -> list[str]:
        """The names of the engines that have the guard."""
        in_docker = self.docker and self.docker.guard_runtimes
        in_podman = self.podman and self.podman.runs_guard
        return [name for name, has in (("Docker", in_docker), ("Podman", in_podman)) if has]

    @property
    def unguarded(self) -> list[str]:
        """The names of the engines that are known to lack it."""
        known = {"Docker": self.docker and not self.docker.error, "Podman": self.podman}
        return [name for name, facts in known.items() if facts and name not in self.guarded]

    def nvidia_runtimes(self, *, guarded: bool) -> list[str]:
        """The toolkit's programs that GPU tasks would run through, with or without the guard."""
        if guarded:
            return [self.guard_nvidia] if self.guard_nvidia and (self.docker or self.podman) else []
        programs = [self.docker.nvidia_path] if self.docker and self.docker.nvidia_path else []
        if self.podman and self.podman.runs_nvidia_runtime:
            programs.append(self.podman.runtime)
        elif self.podman and self.podman.has_hook:
            programs.append(f"{NVIDIA_RUNTIME}.legacy")
        return programs


def gather(
    config: AgentConfig, environment: dict[str, str] | None, seconds: float, uid: int = 0
) -> EngineFacts:
    """`environment` is the agent's, or None if that is unknown. `uid` is the agent's too."""
    facts = gather_runtimes(config, environment, seconds, uid)
    if config.allows_driver("docker"):
        installed, conflict = docker.is_installed(), _docker_conflict()
        facts = replace(facts, docker_installed=installed, docker_conflict=conflict)
    with suppress(Error):  # the check `holders` reports a state file that cannot be read
        if facts.docker or facts.podman:
            harmed = running_jobs.harmed_by_guard(config)
            facts = replace(facts, harmed_tasks=tuple(map(str, harmed)))
    return facts


def gather_runtimes(
    config: AgentConfig, environment: dict[str, str] | None, seconds: float, uid: int
) -> EngineFacts:
    """Only the facts that say which runtimes a GPU task goes through."""
    guard = guard_config.load()
    problem, nvidia = guard.problem, None
    try:
        nvidia = guard.nvidia_runtime()
    except Error as error:
        problem = problem or error.problem
    with_docker, podman_driver = config.allows_driver("docker"), drivers.podman(config)
    return EngineFacts(
        docker=_docker(config, environment, seconds) if with_docker else None,
        podman=_podman(podman_driver, uid, seconds) if podman_driver else None,
        guard_file=guard_config.path(),
        guard_problem=problem,
        guard_state_dir=Path(guard.state_dir),
        guard_nvidia=nvidia,
        toolkit=toolkit.gather(),
        guard_in_force=activation.is_in_force(guard),
    )


def _docker(
    config: AgentConfig, environment: dict[str, str] | None, seconds: float
) -> DockerFacts | None:
    driver, block = drivers.docker(config), config.plugins.get("docker", PluginBlock())
    api = sockets.api(docker.endpoint(config, environment), seconds)
    facts = DockerFacts(
        endpoint=str(api),
        nvidia_runtime=driver.nvidia_runtime,
        allow_runtimes=driver.allow_runtimes,
        place=block.places.get("allow_runtimes") or block.place,
    )
    try:
        runtimes = docker.runtimes(api)
    except NotFoundError:
        return None
    except Error as error:
        return replace(facts, error=str(error))
    guards = {name: path for name, path in runtimes.paths.items() if launchers.leads_to_guard(path)}
    nvidia = runtimes.paths.get(facts.nvidia_runtime, "")
    return replace(
        facts,
        default_runtime=runtimes.default,
        runtimes=tuple(runtimes.paths),
        guard_runtimes=tuple(guards),
        missing_programs=_missing_programs(guards.values(), seconds),
        nvidia_path=nvidia,
        nvidia_missing=bool(nvidia) and not executables.of_system(nvidia),
    )


def _docker_conflict() -> str | None:
    """Docker takes runtimes from both its flags and its file, but not a default from both."""
    unit, flag = docker.from_unit(), "--default-runtime"
    with suppress(OSError, ValueError, Error):
        if unit and flag in unit.runtime_flags:
            key = docker.KEYS_BY_FLAG[flag]
            if key in json_text.decode(files.read(unit.config_file).decode()):
                return f'{unit} has the flag {flag} and {unit.config_file} has "{key}"'
    return None


def _podman(driver: drivers.PodmanDriver, uid: int, seconds: float) -> PodmanFacts | None:
    """None if the agent has only the driver, with no Podman for it to use."""
    layers, config_problem, no_answer, live = [], None, None, []
    for file in podman.config_files():
        try:
            layers.append(podman.read(file))
        except Error as error:
            config_problem = config_problem or error.problem
    settings = podman.merge(layers)
    for address in driver.addresses(uid):
        api = sockets.api(address, seconds)
        try:
            if not address.startswith("unix:") or sockets.listener(address) is not None:
                live.append(podman.service(api).runtime.path)
        except Error as error:
            no_answer = f"Podman does not answer at {api}: {error.problem}"
    if not (live or no_answer or podman.is_installed()):
        return None
    # Of several services, any one without the guard is a way round it.
    path = min(live or [settings.default.path], key=launchers.leads_to_guard)
    runs_guard = launchers.leads_to_guard(path)
    # Podman skips a path that it cannot run, and then takes the runtime of that name on PATH.
    written = map(str, settings.runtimes.get(settings.default.name, []))
    guards = filter(launchers.leads_to_guard, (path, *written))
    hooks = (file for each in settings.hook_directories for file in Path(each).glob("*.json"))
    return PodmanFacts(
        runtime=path,
        runs_guard=runs_guard,
        missing_programs=_missing_programs(guards, seconds),
        has_hook=any(map(_is_nvidia_hook, hooks)),
        volumes=driver.volumes,
        guard_configured=launchers.leads_to_guard(settings.default.path),
        config_problem=config_problem,
        error=no_answer,
    )


def _missing_programs(runtimes: Iterable[str], seconds: float) -> tuple[str, ...]:
    """Which of these paths cannot be run, and which of the guards that they launch."""
    paths = {path for path in runtimes if "/" in path}
    guards = {launcher.guard for launcher in map(launchers.read, paths) if launcher}
    missing = {path for path in paths | guards if not os.access(path, os.X_OK)}
    return tuple(sorted(missing | {path for path in guards - missing if _fails(path, seconds)}))


def _fails(guard: str, seconds: float) -> bool:
    """Whether the guard does not start, as when its Python is gone. It only asks runc's version."""
    if users.untrusted_owner(Path(guard), users.by_id(os.geteuid())):
        return False
    try:
        done = subprocess.run(
            [guard, "--version"], capture_output=True, timeout=seconds, check=False
        )
    except subprocess.TimeoutExpired:
        return False
    except OSError:
        return True
    return done.returncode != 0


def _is_nvidia_hook(file: Path) -> bool:
    """Whether the file declares NVIDIA's hook, and the hook's program exists."""
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        content = files.read(file)
        return _NVIDIA_HOOK in content and os.access(json.loads(content)["hook"]["path"], os.X_OK)
    return False
