"""Finds this distribution's other executables."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

from nomad_gpu.errors import Error

PLUGIN = "nomad-device-nvidia"


def find(name: str) -> Path:
    """Beside the running program if possible: PATH may lead to HashiCorp's plugin of that name."""
    folders = [
        Path(sys.argv[0]).resolve().parent,
        sysconfig.get_path("scripts"),
        *os.get_exec_path(),
    ]
    found = shutil.which(name, path=os.pathsep.join(map(str, folders)))
    if not found:
        raise Error(f"cannot find the executable {name}; reinstall nomad-gpu")
    return Path(found).absolute()
