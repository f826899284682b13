"""Run a command on the cluster's GPUs, as if it ran here.

  nomad-gpu run --gpus 2 -- python train.py
  nomad-gpu run --gpu-memory 10GiB --image pytorch/pytorch --pty -- bash

Nothing is uploaded. Without --image, the node needs the same user and directory as here.
The exit status is the command's, 124 at the time limit, and 125 if it never ran or was lost.
It reaches Nomad as `nomad-gpu status` does.
"""

import argparse
import fcntl
import math
import os
import pwd
import re
import secrets
import sys
import termios
import unicodedata
from contextlib import suppress
from pathlib import Path

from nomad_gpu import durations
from nomad_gpu.api.nomad import RefusedError
from nomad_gpu.api.runs import RunClient
from nomad_gpu.cluster.run import fit, job_file
from nomad_gpu.cluster.run.follow import Follower
from nomad_gpu.cluster.run.logs import write_all
from nomad_gpu.cluster.run.prepare import Prepared, prepare
from nomad_gpu.cluster.run.request import Request
from nomad_gpu.cluster.run.submit import submit
from nomad_gpu.cluster.run.watchdog import Watchdog
from nomad_gpu.errors import Error
from nomad_gpu.text import printable

_PTY_SECONDS = 8 * 3600  # so that a forgotten shell gives its GPU back
# What finds the caller's programs. The rest may be secret, and others can read a job.
_INHERITED = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX", "LANG")
_SET_BY_THE_PLUGIN = ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES")
_READ_BY_THE_LAUNCHER = ("NOMAD_ALLOC_DIR", "NOMAD_ALLOC_ID", "NOMAD_TASK_DIR", "NOMAD_TASK_NAME")
_MIB = {"m": 1, "g": 2**10, "t": 2**20}
_LEAST_MIB = 16
_ROOT = ("", "root", "0")  # most images run as root
_MAX_COUNT = 9999
_MAX_TEXT_BYTES = 2**19  # of the command and its variables. Every allocation has a copy of the job


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND..."
    add, gpus = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    gpus("--gpus", type=_count, metavar="N", help="whole GPUs (default: 1)")
    gpus("--gpu-memory", type=_mib, metavar="SIZE", help="part of one GPU instead, such as 10GiB")
    add("--model", metavar="TEXT", help="only GPUs whose model has this text, in any letter case")
    add("--ram", type=_mib, metavar="SIZE", help="a hard limit (default: by the node's size)")
    add("--cpus", type=_count, metavar="N", help="cores of its own (default: it shares them)")
    add("--image", help="run in this image, under Docker or Podman (default: under raw_exec)")
    add(
        "--env",
        type=_variable,
        action="append",
        default=[],
        metavar="NAME[=VALUE]",
        help="set a variable, or pass on yours; whoever may read the job can read it",
    )
    add("--chdir", metavar="DIR", help="where it runs (default: here, or as the image says)")
    add("--user", help="who runs it, or '' for the agent's user (default: you, or the image's)")
    add(
        "--namespace",
        "-namespace",
        type=_name,
        # NOMAD_NAMESPACE is often "*", for lists.
        default=os.environ.get("NOMAD_NAMESPACE", "").replace("*", "") or "default",
        help="the job's (default: NOMAD_NAMESPACE, or default)",
    )
    add("--node-pool", type=_name, metavar="POOL", help="the job's (default: Nomad's)")
    add("--name", type=_name, help="the start of the job's name (default: USER-COMMAND)")
    add("--time", type=_seconds, help="a limit on the running time, such as 4h (with --pty: 8h)")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--pty", action="store_true", help="give it a terminal")
    mode("--detach", action="store_true", help="print the job's name, and return")
    add("--dry-run", action="store_true", help="print the job, for `nomad job run`")
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="with its arguments")


def run(arguments: argparse.Namespace) -> int:
    if not (sys.stdout and sys.stderr):  # a connection to Nomad would take its descriptor
        raise Error("stdout or stderr is closed", "redirect it to /dev/null instead")
    request = request_of(arguments)
    nomad = RunClient(os.environ, request.namespace)
    if arguments.dry_run:
        write_all(sys.stdout.fileno(), _job_file(nomad, request).encode())
        return 0
    if request.detach:
        submit(nomad, _prepare(nomad, request).job)
        print(request.job_id)
        return 0
    watchdog = Watchdog(nomad, request.job_id)
    choices, job = _prepare(nomad, request)
    watchdog.submitting()
    try:
        submit(nomad, job)
    except RefusedError:
        watchdog.refused()
        raise
    watchdog.registered()
    return Follower(nomad, request, choices.ram_mib, _say).follow()


def request_of(arguments: argparse.Namespace) -> Request:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not (command and command[0]):
        raise Error("no command is given", "a correct example: nomad-gpu run -- nvidia-smi")
    if arguments.image == "":  # as from a shell variable that is not set
        raise Error("--image is empty", "name an image, or leave it out")
    user, directory, env = arguments.user, arguments.chdir, dict[str, str]()
    if not arguments.image:
        user = _own_name() if user is None else user
        directory = _absolute(directory or "")
        env = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        with suppress(KeyError):  # Nomad 1.7 leaves these as the agent has them
            env |= {"HOME": pwd.getpwnam(user).pw_dir, "USER": user, "LOGNAME": user}
    if arguments.pty:
        env["TERM"] = os.environ.get("TERM", "xterm")
    env |= dict(arguments.env)
    _check_texts([*command, directory or "", *env.values(), user or "", arguments.image or ""])
    _check_texts([arguments.model or ""])
    return Request(
        job_id=f"{arguments.name or _default_name(command[0])}-{secrets.token_hex(3)}",
        command=tuple(command),
        namespace=arguments.namespace,
        node_pool=arguments.node_pool or "",
        gpus=arguments.gpus or 1,
        gib=math.ceil((arguments.gpu_memory or 0) / 1024),
        model=arguments.model or "",
        ram_mib=arguments.ram or 0,
        cpus=arguments.cpus or 0,
        image=arguments.image or "",
        env=env,
        directory=directory or "",
        user=user or "",
        seconds=arguments.time or (_PTY_SECONDS if arguments.pty else 0),
        pty=arguments.pty,
        detach=arguments.detach,
    )


def _prepare(nomad: RunClient, request: Request) -> Prepared:
    prepared = prepare(nomad, request)
    if not request.pty and _has_input():
        _say("stdin is not passed on to the command; only --pty does that")
    if prepared.choices.driver == "podman" and not request.pty and request.user not in _ROOT:
        _say("for a user other than root, Podman merges stderr into stdout and marks each line")
    return prepared


def _job_file(nomad: RunClient, request: Request) -> str:
    """It needs no cluster, but suits the one that there is."""
    if request.pty:
        _say("with --pty the job only sleeps; `nomad alloc exec` would start the command in it")
    try:
        choices = prepare(nomad, request).choices
    except Error as error:
        _say(f"warning: {error}")
        choices = fit.usual_choices(request, request.drivers[0])
    return job_file.render(request, choices)


def _say(words: str) -> None:
    """In one write, as other threads write there too."""
    end = "\r\n" if os.isatty(2) else "\n"  # the terminal may be in raw mode
    with suppress(OSError):
        write_all(2, f"nomad-gpu: {printable(words)}{end}".encode())


def _has_input() -> bool:
    try:
        return not os.isatty(0) and any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    except OSError:
        return False


def _absolute(directory: str) -> str:
    try:
        return str(Path(directory).absolute())
    except FileNotFoundError:
        raise Error("the current directory has been deleted", "change to another") from None


def _own_name() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        raise Error(f"user {os.geteuid()} has no name here", "give --user") from None


def _default_name(program: str) -> str:
    name = Path(program).name
    with suppress(Error):
        name = f"{_own_name()}-{name}"
    return "-".join(re.findall(r"[A-Za-z0-9_]+", name))[:40] or "run"


def _check_texts(texts: list[str]) -> None:
    """A job is JSON, and HCL puts all text in Unicode's normal form C."""
    if sum(len(os.fsencode(text)) for text in texts) > _MAX_TEXT_BYTES:
        problem = f"the command and its variables are over {_MAX_TEXT_BYTES // 1024} KiB"
        raise Error(problem, "put them in a script")
    for text in texts:
        if re.search("[\ud800-\udfff]", text) or not unicodedata.is_normalized("NFC", text):
            problem = f"Nomad would change {text[:100]!a}, as it is not UTF-8 in composed form"
            raise Error(problem, "put it in a script")


def _count(text: str) -> int:
    if not (re.fullmatch("[0-9]{1,9}", text) and 1 <= int(text) <= _MAX_COUNT):
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number from 1 to {_MAX_COUNT}")
    return int(text)


def _mib(text: str) -> int:
    """G, GB and GiB are the same, as in Docker's options and Nomad's own `memory`."""
    size = re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]{1,6})?) ?([mgt])(?:i?b|i)?", text.lower())
    if not size or (mib := math.ceil(float(size[1]) * _MIB[size[2]])) < _LEAST_MIB:
        raise argparse.ArgumentTypeError(
            f"{text!r} is no size of {_LEAST_MIB}MiB or more; a correct example: 10GiB"
        )
    return mib


def _seconds(text: str) -> int:
    try:
        return math.ceil(durations.parse(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} {error}; a correct example: 4h") from None


def _name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-][A-Za-z0-9_.-]{0,127}", text):
        raise argparse.ArgumentTypeError(
            f"{text!r} is no name of up to 128 letters, digits, dots, dashes and underscores"
        )
    return text


def _variable(text: str) -> tuple[str, str]:
    name, has_value, value = text.partition("=")
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise argparse.ArgumentTypeError(f"{name!r} is no name of a variable")
    if name in _SET_BY_THE_PLUGIN:
        raise argparse.ArgumentTypeError(f"{name} is set on the node, to the command's own GPUs")
    if name in _READ_BY_THE_LAUNCHER:
        raise argparse.ArgumentTypeError(f"{name} is set on the node, by Nomad")
    if not has_value and name not in os.environ:
        raise argparse.ArgumentTypeError(f"{name} is not set here; give {name}=VALUE")
    return name, value if has_value else os.environ[name]
