"""Puts the working tree into the Debian guest, laid out and configured as on NixOS."""

import json
import shutil
import subprocess
from pathlib import Path

from nomad_gpu import executables
from nomad_gpu.sim import library
from tests.nix import project

HERE = Path(__file__).parent
IMAGE = "busybox:local"
GENERATOR = "nvidia-container-toolkit-cdi-generator.service"
# For node.nix, in place of store paths.
COMMANDS = {
    "cdi": "/usr/bin/python3 -IS /mnt/cdi.py --state-dir=/var/lib/nomad-gpu "
    "--generator=/mnt/generate-cdi --needs-module",
    "generate": "/mnt/generate-cdi",
    "nvidiaRuntime": "/opt/toolkit/nvidia-container-runtime.cdi",
    "udevadm": "/usr/bin/udevadm",
}

_SCRIPTS = (
    "nixos-module/cdi.py",
    "tests/guard/toolkit_stand_in.py",
    "tests/vm/debian/generate-cdi",
    "tests/vm/make-driver",
    "tests/vm/simulate-gpu",
)
_UDEV_RULES = "/etc/udev/rules.d/99-local.rules"
_LIBRARIES = ["/mnt/project", "/opt/libraries"]
_BUILDS = {"flag-off": _LIBRARIES, "flag-on": [*_LIBRARIES, "/opt/nvidia-ml-py"]}


def lay_out(payload, nomad, image):
    package = payload / "project/nomad_gpu"
    caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(project.ROOT / "plugin/nomad_gpu", package, ignore=caches)
    shutil.copy(library.find_or_build(), package / "sim" / library.SONAME)
    # With the guest's own Python, but here, where it is not emulated.
    compile_all = [image / "python", "-m", "compileall", "-q", "-s", payload, "-p", "/mnt", package]
    subprocess.run([*compile_all, "--invalidation-mode=unchecked-hash"], check=True)
    shutil.copy(nomad, payload / "nomad")
    for script in _SCRIPTS:
        shutil.copy(project.ROOT / script, payload)
    for build, paths in _BUILDS.items():
        for directory in ("bin", "plugins"):
            (payload / build / directory).mkdir(parents=True)
        # Like nixpkgs' launchers, these carry their own search path.
        for name, target in project.METADATA["scripts"].items():
            module, function = target.split(":")
            launcher = payload / build / "bin" / name
            launcher.write_text(
                f"#!/usr/bin/python3\nimport sys\nsys.path += {paths}\n"
                f"from {module} import {function}\nsys.exit({function}())\n"
            )
            launcher.chmod(0o755)
        plugin = executables.PLUGIN
        (payload / build / "plugins" / plugin).symlink_to(f"../bin/{plugin}")


def prepare(guest):
    guest.run("""
        ln -s /mnt/nomad /mnt/flag-on/bin/nomad-gpu /usr/local/bin
        mkdir -p /run/current-system
        ln -s /mnt/flag-on /run/current-system/sw
    """)


def stop_nomad(guest):
    guest.run("if [ -e /etc/systemd/system/nomad.service ]; then systemctl stop nomad; fi")


def switch_to(guest, files):
    """Replaces the node with a new one. `files` is the value of node.nix."""
    stop_nomad(guest)
    guest.run("""
        awk '$2 ~ "^/var/lib/.*nomad" { print $2 }' /proc/mounts | sort -r | xargs -r umount
        rm -rf /var/lib/nomad* /var/lib/private/nomad*
    """)
    node = files["node"]
    _remove_driver(guest, files["driver"])
    guest.run(f"/mnt/simulate-gpu {node['profile']}")
    if node["driver"]:
        _add_driver(guest, files["driver"])
    if node["docker"]:
        guest.write("/etc/nomad-gpu/runtime.json", json.dumps(files["guard"]))
        _start_docker(guest, json.dumps(files["docker"]))
    else:
        guest.run("systemctl stop docker.socket docker containerd; rm -f /etc/docker/daemon.json")
    guest.write("/etc/nomad.json", json.dumps(files["agent"]))
    build = "flag-on" if node["nvidiaGpuSupport"] else "flag-off"
    start = f"/mnt/nomad agent -config=/etc/nomad.json -plugin-dir=/mnt/{build}/plugins"
    sections = {
        "Unit": {"After": GENERATOR},
        "Install": {"WantedBy": "multi-user.target"},
        "Service": {"ExecStart": start, **files["service"]},
    }
    _write_unit(guest, "nomad.service", sections)
    guest.run("systemctl enable --now nomad")


def on_machine(guest, *calls):
    """Calls methods of the simulated `Machine`, each given as source text."""
    script = (
        "from pathlib import Path\nfrom nomad_gpu.sim.machine import Machine\n"
        "machine = Machine(Path('/dev/shm/simulated-gpu'))\n"
    )
    script += "".join(f"machine.{call}\n" for call in calls)
    python(guest, script)


def python(guest, script):
    """The output of a script that may import the product."""
    return guest.run(f"PYTHONPATH={':'.join(_LIBRARIES)} python3 -", script)


def _start_docker(guest, settings):
    """Starts Docker with the test image, unless it already runs with these settings."""
    if guest.attempt("cat /etc/docker/daemon.json").stdout == settings:
        return
    guest.write("/etc/docker/daemon.json", settings)
    guest.run(f"""
        systemctl restart docker
        cd "$(mktemp -d)"
        chmod 755 .
        mkdir bin
        cp /usr/bin/busybox bin/sh
        for name in cat ls env sleep; do ln bin/sh bin/$name; done
        tar -c . | docker import - {IMAGE}
    """)


def _add_driver(guest, driver):
    """What NixOS has with a driver configured. NVIDIA's toolkit is in no archive that the tests
    reach, so its generator and its runtime are stand-ins."""
    runtime = COMMANDS["nvidiaRuntime"]
    stand_in = "python3 -IS /mnt/toolkit_stand_in.py /opt/toolkit/no-gpus.json runc"
    guest.write(runtime, f'#!/bin/sh\nexec {stand_in} "$@"\n')
    guest.write("/opt/toolkit/no-gpus.json", "{}")
    guest.write(
        "/etc/nvidia-container-runtime/config.toml", '[nvidia-container-runtime]\nmode = "cdi"\n'
    )
    guest.write(_UDEV_RULES, driver["udevRule"])
    for name, sections in driver["units"].items():
        _write_unit(guest, name, sections)
    guest.run(f"""
        chmod +x {runtime}
        /mnt/make-driver /opt/driver {driver["version"]}
        ln -sfn /opt/driver /run/opengl-driver
        udevadm control --reload
        systemctl daemon-reload
        systemctl start {GENERATOR} nomad-gpu-cdi.timer nomad-gpu-cdi.path
    """)


def _remove_driver(guest, driver):
    units = " ".join(driver["units"])
    guest.run(f"""
        [ -e {_UDEV_RULES} ] || exit 0
        systemctl stop {units}
        cd /etc/systemd/system
        rm -rf {units} {_UDEV_RULES} /run/cdi /run/opengl-driver /etc/nvidia-container-runtime
        udevadm control --reload
    """)


def _write_unit(guest, name, sections):
    lines = []
    for section, settings in sections.items():
        lines.append(f"[{section}]")
        for key, values in settings.items():
            lines += (f"{key}={one}" for one in (values if isinstance(values, list) else [values]))
    guest.write(f"/etc/systemd/system/{name}", "\n".join([*lines, ""]))
