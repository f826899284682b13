"""A GPU server as a reader has it: Docker, NVIDIA's toolkit, and Nomad with its default drivers.

The agent is outside dev mode, and has raw_exec off. systemd and NVIDIA's tools are stand-ins that
record their calls, which `Node` then carries out on the agent and the simulated machine.
"""

import configparser
import io
import re
import shlex
import subprocess
import tarfile
from pathlib import Path
from urllib.parse import urlencode

from nomad_gpu.isolation.guard.config import DEFAULT_BINDINGS_DIR
from nomad_gpu.settings import DEFAULT_STATE_DIR
from tests.guard import engines
from tests.manual.terminal import SYSTEM_PATH, TIMEOUT, VENV, Terminal, forget_hosts_install
from tests.support import jobs
from tests.support.waiting import holds

IMAGE = "ubuntu:24.04"
NEW_DRIVER = "590.44.01"
_PROGRAMS_IN_IMAGE = {
    # Nomad's Docker driver can miss the output of a container that ends at once.
    "nvidia-smi": "echo $NOMAD_GPU_UUIDS /dev/nvidia[0-9]*; sleep 1",
    "bash": 'exec sh "$@"',
}
_UNTIL_DONE = "echo $NOMAD_GPU_UUIDS; until [ -e /local/done ]; do sleep 0.2; done"


def gpus_in(output):
    """The UUIDs and the device nodes that the image's `nvidia-smi` has printed."""
    ((uuids, nodes),) = re.findall(r"(?m)^(GPU-\S+) (/dev/nvidia.*?)\r?$", output)
    return uuids.split(","), nodes.split()


class Node:
    def __init__(self, live, directory, installed, cleanup):
        self.live, self.agent, self.machine = live, live.rig.agent, live.rig.machine
        self.sandbox, self._cleanup = live.sandbox, cleanup
        self._persistence_daemon_runs = True
        (self.agent.config_dir / "01-raw-exec.hcl").unlink()
        live.rig.change_base(lambda base: base["client"].update(memory_total_mb=2**17))
        # The sandbox has neither of the host's. As plain directories, these can be removed.
        self.sandbox.unmount(DEFAULT_STATE_DIR)
        self.sandbox.unmount(Path(DEFAULT_BINDINGS_DIR))
        forget_hosts_install(self.sandbox)
        self.sandbox.run(VENV.symlink_to, installed)

        self.programs, self._calls = directory / "bin", directory / "calls"
        self.programs.mkdir()
        (self.programs / "nomad").symlink_to(self.agent.nomad)
        (self.programs / "nvidia-container-runtime").symlink_to(live.nvidia)
        for name in ("systemctl", "modprobe", "nvidia-smi"):
            (self.programs / name).write_text(f'#!/bin/sh\necho {name} "$@" >>{self._calls}\n')
            (self.programs / name).chmod(0o755)
        self._calls.touch()
        environment = live.rig.environment | {"PATH": f"{self.programs}:{SYSTEM_PATH}"}
        self.terminal = Terminal(self.sandbox, directory, environment, self._carry_out_calls)

        live.start_docker()
        self._add_image()
        cleanup.push(self.agent)  # its tasks must stop while Docker is still there

    def put_on_path(self):
        self.terminal.environment["PATH"] += f":{VENV}/bin"

    def install(self, *settings, agent_config=""):
        """Starts the agent with the plugin and the guard. `settings` are lines for the plugin."""
        self.put_on_path()
        (self.agent.config_dir / "reader.hcl").write_text(agent_config)
        self.terminal.run(f"nomad-gpu install --config {self.agent.config_dir}")
        block = self.agent.config_dir / "nomad-gpu.hcl"
        before, opening, after = block.read_text().partition("config {")  # the plugin's is first
        block.write_text("\n".join([before + opening, *settings, after]))
        self.agent.start()
        self.wait_until_healthy()

    def wait_until_healthy(self):
        def is_ready():
            health, docker = jobs.health(self.agent), self.agent.node()["Drivers"]["docker"]
            return health and not any(health.values()) and docker["Healthy"]

        self.agent.wait_for(is_ready, "healthy GPUs and Docker", TIMEOUT)

    def start_job(self, job_id, kind="batch", gpus=1):
        """Returns the allocation of a container that prints its GPUs, and runs until `end_job`."""
        device = f'device "nvidia/gpu" {{ count = {gpus} }}' if gpus else ""
        hcl = jobs.shell_job(_UNTIL_DONE, device, driver="docker", task='kill_signal = "SIGKILL"')
        hcl = hcl.replace("config {", f'config {{\nimage = "{IMAGE}"')
        if kind == "service":
            hcl = hcl.replace('"batch"', '"service"').replace("reschedule { attempts = 0 }", "")
        return jobs.start(self.agent, hcl, job_id)

    def end_job(self, allocation):
        (self.agent.folder / "data/alloc" / allocation["ID"] / "main/local/done").touch()

    def replacement(self, allocation):
        """The allocation that runs in this one's place."""

        def others():
            running = jobs.in_state(self.agent, allocation["JobID"], "running")
            return [other for other in running if other["ID"] != allocation["ID"]]

        return self.agent.wait_for(others, "a replacement", TIMEOUT)[0]

    def drain_beside(self, training, line):
        """Runs a drain, which must wait for this batch allocation however long that takes."""
        assert line.startswith("nomad node drain -enable")
        drain = self.terminal.start(line)
        self._cleanup.callback(drain.kill)
        strategy = self.agent.wait_for(lambda: self.agent.node()["DrainStrategy"], "the drain")
        assert strategy["Deadline"] == 0, "Nomad kills batch jobs at the deadline"

        def waits():
            (allocation,) = self.agent.allocations(training["JobID"])
            return drain.poll() is None and allocation["DesiredStatus"] == "run"

        holds(waits, 2)
        self.end_job(training)
        self.terminal.finish(drain)
        ended = jobs.wait_until_ended(self.agent, training["JobID"])
        exits = [e for e in ended["TaskStates"]["main"]["Events"] if e["Type"] == "Terminated"]
        assert [event["ExitCode"] for event in exits] == [0]

    def _add_image(self):
        buffer = io.BytesIO(engines.root_filesystem())
        with tarfile.open(fileobj=buffer, mode="a") as archive:
            for name, command in _PROGRAMS_IN_IMAGE.items():
                script = f"#!/bin/sh\n{command}\n".encode()
                entry = tarfile.TarInfo(f"bin/{name}")
                entry.size, entry.mode = len(script), 0o755
                archive.addfile(entry, io.BytesIO(script))
        query = urlencode({"fromSrc": "-", "repo": IMAGE, "changes": "ENV PATH=/bin"})
        self.live.docker.api("POST", f"images/create?{query}", buffer.getvalue())

    def _carry_out_calls(self):
        calls = self._calls.read_text().splitlines()
        self._calls.write_text("")
        for call in calls:
            self._carry_out(call.split())

    def _carry_out(self, call):
        match call:
            case ["systemctl", "restart", "nomad"]:
                self.agent.stop()
                self.agent.start()
            case ["systemctl", "start" | "stop" as verb, "nvidia-persistenced"]:
                self._persistence_daemon_runs = verb == "start"
            case ["systemctl", "enable", "--now", name]:
                self._start_service(name)
            case ["modprobe", "-r", *_, "nvidia"]:
                self._require_closed_driver()
                with self.machine.edit() as spec:
                    spec.driver_version = None
            case ["modprobe", "nvidia_uvm"]:
                with self.machine.edit() as spec:
                    spec.driver_version = spec.library_version
            case ["nvidia-smi", "--gpu-reset", "-i", uuid]:
                self._require_closed_driver()
                self.machine.heal(self.machine.uuids.index(uuid))
            case ["nvidia-smi", "-i", index, "-mig", "1"]:
                self._require_closed_driver()
                self.machine.set(int(index), mig=True)
            case ["nvidia-smi", "mig", "-i", index, "-cgi", profiles, "-C"]:
                devices = [
                    {"profile": profile, "gpu_instance": number, "memory_mib": 20096}
                    for number, profile in enumerate(profiles.split(","), 1)
                ]
                self.machine.set(int(index), slices=devices)
            case _:
                raise AssertionError(f"no stand-in does this: {call}")

    def _require_closed_driver(self):
        assert (self.machine.holders(), self._persistence_daemon_runs) == ([], False)

    def _start_service(self, name):
        """Runs a unit's program as systemd would: as no real user, and with only its variables."""
        path = Path(f"/etc/systemd/system/{name}.service")
        (unit := configparser.ConfigParser()).read_string(self.sandbox.run(path.read_text))
        lines = self.sandbox.run(Path(unit["Service"]["EnvironmentFile"].lstrip("-")).read_text)
        variables = dict(line.split("=", 1) for line in lines.splitlines())
        command = shlex.split(unit["Service"]["ExecStart"])
        service = self.sandbox.run(subprocess.Popen, command, env=variables, user="nobody", cwd="/")
        self._cleanup.callback(lambda: (service.terminate(), service.wait()))
