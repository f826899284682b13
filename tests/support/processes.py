import subprocess
import time
from contextlib import suppress

import psutil

from nomad_gpu import executables


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def cli(*arguments, sandbox=None, **options):
    """Runs `nomad-gpu`, on the sandbox's machine if one is given."""
    command = [executables.find("nomad-gpu"), *map(str, arguments)]
    options = {"capture_output": True, "text": True, "timeout": 200} | options
    if sandbox:
        return sandbox.run(subprocess.run, command, **options)
    return subprocess.run(command, check=False, **options)


def kill_descendants(agent):
    """A killed agent's helpers and tasks have no parent to find them by, but keep its variables."""

    def find():
        every = psutil.process_iter(["environ"])
        mine = agent.environment["TMPDIR"]
        return [one for one in every if (one.info["environ"] or {}).get("TMPDIR") == mine]

    while found := find():
        for process in found:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(0.1)
