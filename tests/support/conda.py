"""Programs from conda-forge, installed into the cache on first use."""

import fcntl
import shutil
import subprocess

from nomad_gpu.sim.cache import cache_dir
from tests.support.prerequisites import need


def program(name, environment, versions):
    """The path of a program, in an environment that has these versions of packages."""
    prefix = cache_dir() / "-".join([environment, *versions.values()])
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with (prefix.parent / f"{environment}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "bin" / name).exists():
            conda = need(shutil.which("micromamba") or shutil.which("conda"), f"`{name}` or conda")
            command = [conda, "create", "--yes", "--quiet", "--prefix", prefix]
            command += ["--override-channels", "--channel", "conda-forge"]
            command += map("=".join, versions.items())
            result = subprocess.run(command, capture_output=True, text=True, check=False)
            need(not result.returncode, f"`{name}` from conda-forge: {result.stderr[-500:]}")
    return prefix / "bin" / name
