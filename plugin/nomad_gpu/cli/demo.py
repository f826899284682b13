"""Start a throw-away Nomad with the plugin, run a GPU job on it, and clean up.

It uses this machine's GPUs if it has any, and simulated ones otherwise.
"""

import argparse
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path

from nomad_gpu import executables
from nomad_gpu.cli import list_gpus, options
from nomad_gpu.errors import Error
from nomad_gpu.health import reasons
from nomad_gpu.node import client, probe, state_dir
from nomad_gpu.pool.listings import GPU_TYPE
from nomad_gpu.settings import Settings
from nomad_gpu.sim import nomad_binary, profile
from nomad_gpu.sim.agent import Agent
from nomad_gpu.sim.machine import Machine
from nomad_gpu.sim.sandbox import Sandbox

_DEFAULT_PROFILE = "rtx2080"
_RUN = ("run", "--gpus", "1", "--", "sh", "-c", "echo This command has $NOMAD_GPU_UUIDS")
_JOB = """
job "hello-gpu" {
  type        = "batch"
  datacenters = ["dc1"]

  group "hello" {
    task "hello" {
      driver = "raw_exec"
      config {
        command = "/bin/sh"
        args    = ["-c", "echo Hello from $NOMAD_GPU_UUIDS; exec sleep 600"]
      }
      resources {
        device "nvidia/gpu" {}
      }
    }
  }
}
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--profile", help=f"simulate this machine: a file, or one of {', '.join(profile.names())}"
    )
    parser.add_argument("--keep", action="store_true", help="keep Nomad running until Ctrl-C")


def run(arguments: argparse.Namespace) -> int:
    if not find_spec("pynvml"):  # the simulator needs it too
        raise Error(str(reasons.NO_BINDING))
    chosen = arguments.profile or _profile_if_needed()
    spec = profile.load(chosen) if chosen else None
    nomad = nomad_binary.find()
    with ExitStack() as stack:
        directory = Path(tempfile.mkdtemp(prefix="nomad-gpu-demo-"))
        stack.callback(shutil.rmtree, directory, ignore_errors=True)
        machine = Machine.create(directory / "machine", spec) if spec else None
        _step(f"The GPUs are SIMULATED (profile {chosen})" if spec else "Using this machine's GPUs")
        # A real driver's daemons have their sockets in /run.
        sandbox = stack.enter_context(Sandbox(machine, network=True, host_services=not spec))
        agent = stack.enter_context(Agent(nomad, directory, sandbox, dev=False))
        _demonstrate(agent)
        if arguments.keep:
            _keep(agent)
        _step("Cleaning up")
    return 0


def _profile_if_needed() -> str | None:
    """The profile to simulate, or None if this machine has a healthy GPU that may be opened."""
    with suppress(Error):
        running = client.ask(state_dir.find_state_dir(), client.GetStatus()).status
        if running.mode in ("disabled", "released"):
            _step(f"Leaving this machine's driver closed: {running.problem}")
            return _DEFAULT_PROFILE
    local = probe.query(Settings(), seconds=60)
    if any(device.healthy for device in local.devices):
        return None
    _step(f"No usable GPU here: {local.problem or 'none is healthy'}")
    return _DEFAULT_PROFILE


def _demonstrate(agent: Agent) -> None:
    _step(f"Starting a throw-away {agent.cli('version').splitlines()[0]}")
    agent.add_plugin()
    agent.start()
    agent.wait_for(agent.device_groups, "the node's GPUs")
    agent.wait_for(lambda: agent.api("client/stats")["DeviceStats"], "their stats")
    _step("nomad node status -self -stats (the parts about devices)")
    sections = agent.cli("node", "status", "-self", "-stats").split("\n\n")
    # A disk's block begins with "Device" too.
    gpu_sections = (text for text in sections if text.startswith("Device") and "nvidia/" in text)
    print("\n\n".join(gpu_sections), end="\n\n")
    # A machine may have only MIG devices, whose type has the longer name.
    kind = min(group["Type"] for group in agent.device_groups())
    if kind == GPU_TYPE:
        _run_a_command(agent)
    device = f"nvidia/{kind}"
    _step(f'Running a job file that asks for device "{device}"')
    job = agent.submit(_JOB.replace("nvidia/gpu", device))
    output = agent.wait_for(
        lambda: "".join(agent.output(alloc, "hello") for alloc in agent.allocations(job)), "the job"
    )
    print(output)
    _step("nomad-gpu list")
    list_gpus.show(client.ask(agent.state_dir, client.GetStatus(processes=True)).status)
    print()
    agent.api(f"job/{job}", "DELETE")  # which frees the GPU for whoever keeps the agent


def _run_a_command(agent: Agent) -> None:
    _step(f"nomad-gpu {shlex.join(_RUN)}")
    command = [str(executables.find("nomad-gpu")), _RUN[0], *_own_options(), *_RUN[1:]]
    environment = agent.environment | {"NOMAD_ADDR": agent.address}
    process = agent.sandbox.run(
        lambda: subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment, cwd="/")
    )
    if process.wait():
        raise Error(f"`nomad-gpu run` ended with status {process.returncode}")
    print()


def _own_options() -> list[str]:
    """The agent is this user's, and unless that is root, it cannot be told to run as any user."""
    return ["--user="] if os.geteuid() else []


def _keep(agent: Agent) -> None:
    assert agent.process
    inside = f"nsenter -t {agent.process.pid} -m -n --wd=. " if agent.sandbox.private else ""
    _step("Nomad is still running; Ctrl-C stops it. From another terminal, try:")
    print(f"{inside}{agent.nomad} node status -address={agent.address} -self")
    shell = shlex.join([options.program(), "run", *_own_options(), "--pty", "--", "sh"])
    print(f"{inside}env NOMAD_ADDR={agent.address} {shell}")
    print(f"nomad-gpu list --state-dir {agent.state_dir}", flush=True)
    with suppress(KeyboardInterrupt):
        signal.pause()


def _step(text: str) -> None:
    print(f"==> {text}", flush=True)
