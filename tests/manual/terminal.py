"""A reader's shell, into which the manual's commands are typed one line at a time."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

from tests.support.installs import REPOSITORY

SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
VENV = Path("/opt/nomad-gpu")
TIMEOUT = 240  # seconds. Only a test that fails waits this long


def forget_hosts_install(sandbox):
    """The sandbox's /opt is private, but its entries lead to the host's own files."""
    sandbox.unmount(VENV)
    is_link = sandbox.run(VENV.is_symlink)
    with suppress(FileNotFoundError):
        sandbox.run(VENV.unlink if is_link else VENV.rmdir)


class Terminal:
    """Its directory has the examples, as a checkout does. It calls `after` after each line."""

    def __init__(self, sandbox, directory, environment, after=lambda: None):
        self.sandbox, self.directory, self.environment = sandbox, directory, environment
        self.cwd, self._after = directory, after
        (directory / "examples").symlink_to(REPOSITORY / "examples")

    def start(self, line, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE):
        # The variables are saved for the next line, since this one may export some.
        script = f"{line}\nstatus=$?; env -0 >{self.directory}/variables; exit $status"
        options = {"cwd": self.cwd, "env": self.environment, "text": True}
        streams = {"stdin": stdin, "stdout": stdout, "stderr": subprocess.STDOUT}
        return self.sandbox.run(subprocess.Popen, ["sh", "-c", script], **options, **streams)

    def finish(self, process, statuses=(0,)):
        output, _ = process.communicate(timeout=TIMEOUT)
        print(f"$ {process.args[-1].splitlines()[0]}\n{output}")  # shown if the test fails
        assert process.returncode in statuses
        saved = os.fsdecode((self.directory / "variables").read_bytes())
        self.environment = dict(entry.split("=", 1) for entry in saved.split("\0") if entry)
        self._after()
        return output

    def run(self, line, statuses=(0,)):
        """What the line prints, on either stream."""
        return self.finish(self.start(line), statuses)

    def follow(self, steps, through=None):
        """Runs the steps up to the first that has this text, or all. Returns the last's output."""
        while True:
            output = self.run(line := steps.popleft())
            if through in line if through else not steps:
                return output
