"""Finds the Nomad agent that is meant, by its process or its systemd unit, and reads its config."""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from nomad_gpu import files
from nomad_gpu.agent import config, config_files, users
from nomad_gpu.agent.config import AgentConfig
from nomad_gpu.agent.users import User
from nomad_gpu.errors import Error, NotFoundError

USUAL_CONFIG = Path("/etc/nomad.d")
UNIT = "nomad.service"
UNIT_DIRECTORIES = tuple(
    Path(root, "systemd/system") for root in ("/etc", "/run", "/usr/local/lib", "/usr/lib", "/lib")
)

_LOGIN_UIDS = range(1000, 60001)  # those of people, and not of services
# All that is kept of an agent's environment. The rest may be secret.
_VARIABLES = ("DOCKER_HOST", "HOME", "LD_LIBRARY_PATH", "XDG_STATE_HOME")

_Assignments = list[tuple[str, str]]  # the `key=value` lines of unit files, in order


class SeveralAgentsError(Error):
    """More than one agent runs, and nothing says which one is meant."""


class AgentProcess(Struct, frozen=True):
    """A `nomad agent` process that runs, or the one that the systemd unit would start."""

    arguments: tuple[str, ...]  # after `nomad agent`. They are never shown, as they may hold keys
    user: User | None
    working_directory: Path = Path("/")
    environment: dict[str, str] | None = None  # None if it is unknown
    pid: int | None = None  # None if it comes from the unit


class LocalAgent(Struct, frozen=True):
    """An agent on this machine, with the config that it would start with now."""

    paths: tuple[Path, ...]  # as given to -config
    config: AgentConfig
    process: AgentProcess | None = None

    @property
    def config_directory(self) -> Path | None:
        """The last -config path that is a directory. The agent would read a new file there."""
        return next((path for path in reversed(self.paths) if os.path.isdir(path)), None)  # noqa: PTH112

    def user(self, name: str | None) -> User:
        """The user that the agent runs as. `name` is the value of --user, which decides."""
        if name:
            return users.by_name(name)
        if self.process and self.process.user:
            return self.process.user
        with suppress(OSError):
            if self.config.client_directory:  # the agent makes this itself, unlike data_dir
                return users.by_id(self.config.client_directory.stat().st_uid)
        return users.by_id(os.geteuid())


def find(config_paths: Sequence[Path]) -> LocalAgent:
    """The agent that uses these paths, or with no paths, this machine's client. Raises Error."""
    trusted = [process for process in running() if _is_trusted(process)]
    unit = [process] if (process := from_unit()) else []
    if config_paths:
        return _with_paths(tuple(path.absolute() for path in config_paths), trusted + unit)
    live, stopped = [*map(_with_config, trusted)], [*map(_with_config, unit)]
    # A server may well run beside a client that cannot start.
    agents = _clients(live) or _clients(stopped) or live or stopped
    if len(agents) > 1:
        pids = ", ".join(str(agent.process.pid) for agent in agents if agent.process)
        raise SeveralAgentsError(
            f"several agents are running (processes {pids})", "choose one with --config"
        )
    if not agents and not USUAL_CONFIG.exists():
        raise NotFoundError(
            f"no agent is running, and there is no {UNIT} or {USUAL_CONFIG}",
            "name the agent's config with --config",
        )
    return agents[0] if agents else LocalAgent((USUAL_CONFIG,), config_files.load([USUAL_CONFIG]))


def by_pid(pid: int) -> LocalAgent | None:
    """The agent that runs as this process, if it is one."""
    return next((_with_config(process) for process in running() if process.pid == pid), None)


def same_agent(first: AgentConfig, second: AgentConfig) -> bool:
    """Whether two configs are one agent's. A server and a client may well share some files."""
    ours, theirs = _real_files(first), _real_files(second)
    same_data = not (first.data_dir and second.data_dir) or first.data_dir == second.data_dir
    return bool(ours & theirs) and (same_data or ours <= theirs or theirs <= ours)


def running() -> list[AgentProcess]:
    agents = []
    for proc, words in processes(_is_agent):
        with suppress(OSError):  # the process may exit at any moment
            agents.append(_from_proc(proc, words))
    return agents


def processes(is_wanted: Callable[[list[str]], bool]) -> Iterator[tuple[Path, list[str]]]:
    """The directory in /proc and the command line of each such process.

    Only those in our network and PID namespaces count. Any others belong to containers.
    """
    for proc in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if is_wanted(words := command_line(proc)) and _shares_our_namespaces(proc):
                yield proc, words


def command_line(proc: Path) -> list[str]:
    return os.fsdecode((proc / "cmdline").read_bytes()).split("\0")[:-1]


def unit_command(name: str) -> list[str]:
    """The command line that a systemd unit would start. It is empty if there is no such unit."""
    return _exec_start(_unit_lines(name, UNIT_DIRECTORIES))


def from_unit(directories: Iterable[Path] = UNIT_DIRECTORIES) -> AgentProcess | None:
    """The agent that nomad.service would start."""
    lines = _unit_lines(UNIT, directories)
    values = dict(lines)
    words, user = _exec_start(lines), None
    if not _is_agent(words):
        return None
    with suppress(Error):  # a DynamicUser exists only while the service runs
        groups = " ".join([values.get("Group", ""), *_all_values(lines, "SupplementaryGroups")])
        user = users.with_groups(users.by_name(values.get("User") or "0"), groups.split())
    directory = Path(values.get("WorkingDirectory", "").lstrip("-") or "/")
    return AgentProcess(tuple(words[2:]), user, directory)


def _clients(agents: list[LocalAgent]) -> list[LocalAgent]:
    return [agent for agent in agents if agent.config.client]


def _real_files(agent_config: AgentConfig) -> set[str]:
    return {os.path.realpath(file) for file in agent_config.files}


def _with_paths(paths: tuple[Path, ...], candidates: list[AgentProcess]) -> LocalAgent:
    """The agent of these paths. A process that uses them adds its flags, user and other files."""
    named = config_files.load(paths)
    for process in candidates:
        agent = _with_config(process)
        if same_agent(agent.config, named):
            if named.complete and _real_files(named) <= _real_files(agent.config):
                return agent
            flags = config.from_flags(process.arguments)[1]
            return LocalAgent(paths, config.merge(named, flags), process)
    return LocalAgent(paths, named)


def _with_config(process: AgentProcess) -> LocalAgent:
    written, flags = config.from_flags(process.arguments)
    paths = tuple(process.working_directory / path for path in written)
    return LocalAgent(paths, config.merge(config_files.load(paths), flags), process)


def _is_trusted(process: AgentProcess) -> bool:
    """Whether the process is a service's, or the caller's own.

    Anyone can start a process that looks like an agent, and root must not act on its arguments.
    """
    uid = process.user.uid if process.user else 0
    return uid not in _LOGIN_UIDS or str(uid) in (str(os.geteuid()), os.environ.get("SUDO_UID"))


def _is_agent(words: list[str]) -> bool:
    """Whether a command line is `nomad agent`. `nomad-autoscaler agent` has similar flags."""
    name = Path(words[0]).name if words[1:2] == ["agent"] else ""
    return "nomad" in name and "autoscaler" not in name


def _shares_our_namespaces(proc: Path) -> bool:
    # Unlike the links in ns/, these files may be read by anyone. Each namespace has its own inodes.
    ours = Path("/proc/self")
    if (proc / "net/dev").stat().st_ino != (ours / "net/dev").stat().st_ino:
        return False
    return len(proc_status(proc).get("NSpid", ())) == len(proc_status(ours).get("NSpid", ()))


def _from_proc(proc: Path, words: list[str]) -> AgentProcess:
    status = proc_status(proc)
    user = replace(
        users.by_id(int(status["Uid"][1])),
        gid=int(status["Gid"][1]),
        groups=tuple(map(int, status.get("Groups", ()))),
    )
    process = AgentProcess(tuple(words[2:]), user, pid=int(proc.name))
    with suppress(PermissionError):
        entries = os.fsdecode((proc / "environ").read_bytes()).split("\0")
        pairs = (entry.partition("=") for entry in entries)
        kept = {name: value for name, _, value in pairs if name in _VARIABLES}
        process = replace(process, working_directory=(proc / "cwd").readlink(), environment=kept)
    return process


def proc_status(proc: Path) -> dict[str, list[str]]:
    lines = (proc / "status").read_text(errors="replace").splitlines()
    return {key: rest.split() for key, _, rest in (line.partition(":") for line in lines)}


def _unit_lines(name: str, directories: Iterable[Path]) -> _Assignments:
    """From the unit's files, which are there even when systemd cannot be asked."""
    units = [directory / name for directory in directories]
    drop_ins = {
        file.name: file for unit in units[::-1] for file in unit.parent.glob(f"{name}.d/*.conf")
    }
    main = [unit for unit in units if os.access(unit, os.F_OK)][:1]
    return _assignments(*main, *(drop_ins[name] for name in sorted(drop_ins)))


def _assignments(*paths: Path) -> _Assignments:
    lines = []
    for file in paths:
        with suppress(OSError):
            lines += files.read(file).decode(errors="replace").replace("\\\n", " ").splitlines()
    pairs = (line.partition("=") for line in lines)
    return [(key.strip(), value.strip()) for key, _, value in pairs]


def _all_values(lines: _Assignments, name: str) -> list[str]:
    """The values of a key that may be repeated. As in systemd, an empty value clears the list."""
    values: list[str] = []
    for value in (value for key, value in lines if key == name):
        values = [*values, value] if value else []
    return values


def _exec_start(lines: _Assignments) -> list[str]:
    """The words of ExecStart, with its variables filled in.

    systemd copies credentials only when the service starts, so each path to one becomes the path
    of its source.
    """
    written = (word for line in _all_values(lines, "Environment") for word in _split(line))
    variables = {name: value for name, _, value in (word.partition("=") for word in written)}
    paths = (Path(name.lstrip("-")) for name in _all_values(lines, "EnvironmentFile"))
    variables |= {name: " ".join(_split(value)) for name, value in _assignments(*paths)}
    variables["CREDENTIALS_DIRECTORY"] = "%d"
    words = []
    for word in _split(dict(lines).get("ExecStart", "")):
        if re.fullmatch(r"\$\w+", word):
            words += _split(variables.get(word[1:], ""))
        else:
            words.append(re.sub(r"\$\{(\w+)\}", lambda match: variables.get(match[1], ""), word))
    credentials = (line.partition(":") for line in _all_values(lines, "LoadCredential"))
    source = {f"%d/{name}": file for name, _, file in credentials}
    return [re.sub("%d/.*", lambda match: source.get(match[0]) or match[0], word) for word in words]


def _split(text: str) -> list[str]:
    """The words of a line with shell quoting, or none if a quote is not closed."""
    with suppress(ValueError):
        return shlex.split(text)
    return []
