"""Runs `nomad-gpu run` against a test's own agent."""

import os
import pty
import select
import subprocess
import tempfile
from pathlib import Path
from uuid import uuid4

from nomad_gpu import executables
from tests.support.waiting import until

# Over this, a node deletes each allocation as soon as it has ended, with its logs.
NEARLY_FULL_DISK = "client { gc_disk_usage_threshold = 0.0001 }"
TIMEOUT = 120
LIVE = ("pending", "running", "unknown")


class Client:
    """One `nomad-gpu run`, whose output goes to files unless `options` say otherwise."""

    def __init__(self, agent, *arguments, env=None, **options):
        self.agent, self.name = agent, f"test-{uuid4().hex[:8]}"
        self._files = {name: tempfile.TemporaryFile() for name in ("stdout", "stderr")}  # noqa: SIM115
        command = [executables.find("nomad-gpu"), "run", "--name", self.name, *arguments]
        env = {"PATH": os.environ["PATH"], "NOMAD_ADDR": agent.address} | (env or {})
        options = {"stdin": subprocess.DEVNULL, "cwd": agent.folder} | self._files | options
        self.process = agent.sandbox.run(
            subprocess.Popen, list(map(str, command)), env=env, start_new_session=True, **options
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    @property
    def stdout(self):
        return self._read("stdout")

    @property
    def stderr(self):
        return self._read("stderr").decode(errors="replace")

    def _read(self, name):
        return Path(f"/proc/self/fd/{self._files[name].fileno()}").read_bytes()

    def wait(self):
        return self.process.wait(TIMEOUT)

    def wait_for(self, text):
        """Until either stream has this text."""

        def has_it():
            has_ended = self.process.poll() is not None
            found = text.encode() in self.stdout or text in self.stderr
            assert found or not has_ended, self.stderr
            return found

        until(has_it, TIMEOUT)

    def jobs(self):
        return self.agent.api(f"jobs?namespace=*&prefix={self.name}")

    def allocations(self):
        """Oldest first."""
        found = self.agent.api("allocations?namespace=*&resources=true")
        own = (each for each in found if each["JobID"].startswith(self.name))
        return sorted(own, key=lambda allocation: allocation["CreateIndex"])

    def wait_until_released(self):
        def is_released():
            is_stopped = all(job["Stop"] for job in self.jobs())
            return is_stopped and all(a["ClientStatus"] not in LIVE for a in self.allocations())

        self.agent.wait_for(is_released, "the job to end")


class Terminal(Client):
    """One with --pty, on a terminal of its own."""

    def __init__(self, agent, *arguments, **options):
        self.master, self.slave = pty.openpty()
        self._screen = b""
        super().__init__(agent, "--pty", *arguments, stdin=self.slave, stdout=self.slave, **options)

    def __exit__(self, *_):
        super().__exit__()
        os.close(self.master)
        os.close(self.slave)

    @property
    def stdout(self):
        while select.select([self.master], [], [], 0)[0]:
            self._screen += os.read(self.master, 2**16)
        return self._screen

    def send_keys(self, text):
        os.write(self.master, text.encode())


def run(agent, *arguments, **options):
    """Its exit status, stdout and stderr. Reports of a wait, as on a busy machine, are left out."""
    with Client(agent, *arguments, **options) as client:
        status = client.wait()
        noise = (f"nomad-gpu: {client.name}-", "nomad-gpu: started on ")
        lines = client.stderr.splitlines(keepends=True)
        return status, client.stdout, "".join(line for line in lines if not line.startswith(noise))


def until_file(path):
    """A shell command that waits for this file."""
    return f"until [ -e {path} ]; do sleep 0.1; done"
