"""Writes a request as a job file, in HCL. `--dry-run` prints the text that is otherwise run."""

import re
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files

from nomad_gpu.api.jobs import Constraint, DeviceRequest
from nomad_gpu.cluster.run.request import (
    KEEP_LOGS,
    KEEP_LOGS_SECONDS,
    MAIN,
    SILENCE_SECONDS,
    TIME_LIMIT,
    Choices,
    Request,
)

_LOG_FILES = 10
_KILL_SECONDS = 30  # the most that an agent allows by default
_PULL_SECONDS = 3600  # the default of five minutes is too short for an image with CUDA in it
_FOR_EVER = 2**31 - 1  # in seconds. Not every `sleep` takes "infinity"
_GPUS_IN_ORDER = 16
_ESCAPES = {"\n": "\\n", '"': '\\"', "\\": "\\\\"}
Lines = Iterable[str]


def render(request: Request, choices: Choices) -> str:
    tasks = [*_main_task(request, choices)]
    if request.seconds:
        script = f"exec sleep {request.seconds}"
        lifecycle = _settings(hook="poststart", sidecar=True)
        tasks += _helper_task(request, choices, TIME_LIMIT, script, lifecycle)
    if not (request.detach or request.pty):
        # A stopped job's poststop task runs on, and holds the GPUs. Only a signal ends it sooner.
        script = f"trap 'kill $!; exit 0' TERM; sleep {KEEP_LOGS_SECONDS} & wait"
        tasks += _helper_task(request, choices, KEEP_LOGS, script, _settings(hook="poststop"))
    # `migrate` gives a replacement the file by which launch.sh knows that the command has run.
    disk = _settings(size=choices.disk_mib, sticky=True, migrate=True)
    group = (
        _block("restart", _settings(attempts=0, mode="fail")),
        _block("reschedule", _settings(attempts=0, unlimited=False)),
        _disconnect(choices),
        _block("ephemeral_disk", disk),
    )
    return _job(request, choices.datacenters, *group, tasks)


def probe(
    request: Request, driver: str, device: DeviceRequest | None, constraints: Iterable[Constraint]
) -> str:
    """A job that asks for only these things, for a dry run of the scheduler."""
    resources = _block("resources", _settings(cpu=1, memory=10), _device(device) if device else ())
    task = _block(f'task "{MAIN}"', _settings(driver=driver), resources)
    return _job(request, ("*",), *map(_constraint, constraints), task)


def launcher(request: Request, mode: str) -> list[str]:
    """The command line that runs the request's command on the node. launch.sh has the modes."""
    return _script("launch.sh", mode, request.directory, *request.command)


def on_terminal(request: Request) -> list[str]:
    """The command line that --pty runs inside the sleeping task."""
    command = launcher(request, "terminal")
    return command if request.image else _script("terminal.sh", *command)


def _script(name: str, *arguments: str) -> list[str]:
    lines = files(__package__).joinpath(name).read_text().splitlines()
    script = "\n".join(line for line in map(str.strip, lines) if line and line[0] != "#")
    return ["/bin/sh", "-c", script, "nomad-gpu", *arguments]


def _job(request: Request, datacenters: Sequence[str], *group: Lines) -> str:
    lines = _block(
        f'job "{request.job_id}"',
        _settings(
            type="batch",
            namespace=request.namespace,
            node_pool=request.node_pool or None,
            datacenters=datacenters,
        ),
        _block(f'group "{MAIN}"', *group),
    )
    return "\n".join(lines) + "\n"


def _disconnect(choices: Choices) -> Lines:
    """Without it, an agent that takes over some 20 s to restart loses its task to another node."""
    if choices.has_disconnect_block:
        return _block("disconnect", _settings(lost_after=f"{SILENCE_SECONDS}s", replace=False))
    return _settings(max_client_disconnect=f"{SILENCE_SECONDS}s")


def _main_task(request: Request, choices: Choices) -> Lines:
    env = {"PYTHONUNBUFFERED": "1"}
    command = launcher(request, "container" if request.image else "bare")
    if request.pty:  # the command comes later, through a terminal
        sleep = ["/bin/sh", "-c", f"exec sleep {_FOR_EVER}"]
        command = sleep if request.image else _script("terminal.sh")
    elif choices.driver == "docker":
        env["TINI_KILL_PROCESS_GROUP"] = "1"
    # Nomad replaces ${NAME} in a variable's value, once, and has no escape for it.
    own = {name: text.replace("${", "${NOMAD_META_dollar}{") for name, text in request.env.items()}
    amount = _settings(cores=request.cpus) if request.cpus else _settings(cpu=choices.mhz)
    packing = _packing() if request.gib else ()
    return _block(
        f'task "{MAIN}"',
        _settings(
            driver=choices.driver,
            user=request.user or None,
            kill_signal="SIGINT",
            kill_timeout=f"{_KILL_SECONDS}s",
        ),
        _block(
            "config", _config(request, choices, command, _PULL_SECONDS), _for_real_work(choices)
        ),
        _block("meta", _settings(dollar="$")) if own != request.env else (),
        _block("env", _settings(**env | own)),
        # Nomad wants the disk to be larger than one stream's files.
        _logs(_LOG_FILES, (choices.disk_mib - 1) // _LOG_FILES),
        _block(
            "resources", amount, _settings(memory=choices.ram_mib), _device(request.device, packing)
        ),
    )


def _helper_task(
    request: Request, choices: Choices, name: str, script: str, lifecycle: Lines
) -> Lines:
    # After a stop in the middle of a pull, KEEP_LOGS would go on pulling, and hold the GPUs.
    pull_seconds = KEEP_LOGS_SECONDS if name == KEEP_LOGS else _PULL_SECONDS
    return _block(
        f'task "{name}"',
        _settings(driver=choices.driver, user=request.user or None, kill_signal="SIGKILL"),
        _block("lifecycle", lifecycle),
        _block("config", _config(request, choices, ["/bin/sh", "-c", script], pull_seconds)),
        # NVIDIA's images ask for every GPU.
        _block("env", _settings(NVIDIA_VISIBLE_DEVICES="void")) if request.image else (),
        _logs(1, 1),
        # Nomad 1.7 gives `cpu` to Docker as CPU shares, of which a container needs at least 2.
        _block("resources", _settings(cpu=2, memory=32)),
    )


def _config(request: Request, choices: Choices, command: Sequence[str], pull_seconds: int) -> Lines:
    """The node reads each text in a `config` block as a template once more."""
    words = list(map(_literal, command))
    if choices.driver == "raw_exec":
        return _settings(command=words[0], args=words[1:])
    image = _literal(request.image)
    return _settings(image=image, image_pull_timeout=f"{pull_seconds}s", entrypoint=words)


def _for_real_work(choices: Choices) -> Iterator[str]:
    """A container has 64 MiB of /dev/shm by default, which PyTorch's data loaders soon fill.

    What is used of it counts as the task's RAM, so it needs no smaller limit of its own.
    """
    if choices.driver == "podman":
        yield from _settings(init=True, shm_size=f"{choices.ram_mib}m")
    elif choices.driver == "docker":
        yield from _settings(init=True, shm_size=choices.ram_mib * 2**20)
        # For a user who cannot open Nomad's pipes. By default Docker keeps 4 MB, as UTF-8.
        limits = _settings(**{"max-size": "100m", "max-file": "10", "compress": "false"})
        yield from _block("logging", _settings(type="local"), _block("config", limits))


def _packing() -> Iterator[str]:
    """Nomad picks among GPUs at random, which would leave none whole.

    With memory_on_demand, prefer a GPU that serves shares already. With memory_gpu_ids, a lower
    index meets more of the affinities, so the first GPU that has room wins.
    """
    yield from _block(
        "affinity", _settings(attribute="${device.attr.spare}", value="false", weight=100)
    )
    lower = _settings(attribute="${device.attr.index}", operator="<", weight=10)
    yield from _block(
        'dynamic "affinity"',
        [f"for_each = range(1, {_GPUS_IN_ORDER})"],
        _block("content", lower, ["value = affinity.value"]),
    )


def _device(device: DeviceRequest, affinities: Lines = ()) -> Lines:
    constraints = map(_constraint, device.constraints or ())
    return _block(
        f'device "{device.name}"', _settings(count=device.count), *constraints, affinities
    )


def _constraint(constraint: Constraint) -> Lines:
    return _block(
        "constraint",
        _settings(attribute=constraint.left, operator=constraint.operand, value=constraint.right),
    )


def _logs(count: int, mib: int) -> Lines:
    return _block("logs", _settings(max_files=count, max_file_size=mib))


def _block(header: str, *parts: Lines) -> list[str]:
    return [f"{header} {{", *(f"  {line}" for part in parts for line in part), "}"]


def _settings(**values: str | int | Sequence[str] | None) -> list[str]:
    return [f"{name} = {_value(value)}" for name, value in values.items() if value is not None]


def _value(value: str | int | Sequence[str]) -> str:
    if isinstance(value, int):
        return str(value).lower()
    if not isinstance(value, str):
        return f"[{', '.join(map(_value, value))}]"
    escaped = (
        _ESCAPES.get(char) or (char if char.isprintable() else f"\\U{ord(char):08x}")
        for char in _literal(value)
    )
    return f'"{"".join(escaped)}"'


def _literal(text: str) -> str:
    """A template that gives this text."""
    return re.sub(r"([$%])\{", r"\1\1{", text)
