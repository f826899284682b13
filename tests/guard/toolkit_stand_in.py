"""Stands in for NVIDIA's runtime: it gives a container whichever GPUs it asks for, in any way.

Arguments: a JSON file of minor numbers by UUID, the low-level runtime, then those for that. Like
a CDI file, the first is not brought up to date when the numbers change. It heeds the keys of
config.toml and of JSON CDI files as the toolkit does (internal/modifier/cdi.go).
"""

import json
import os
import sys
import tomllib
from pathlib import Path

MARKERS = "/var/run/nvidia-container-devices/"
CONFIG = Path("/etc/nvidia-container-runtime/config.toml")
CDI_DIRECTORIES = (Path("/etc/cdi"), Path("/var/run/cdi"))


def requests(spec):
    """The devices that the container asks for: by annotation, else by mount, else by variable."""
    annotations = spec.get("annotations", {}).items()
    variables = dict(entry.split("=", 1) for entry in spec["process"]["env"])
    destinations = [mount["destination"] for mount in spec["mounts"]]
    return (
        [value.partition("=")[2] for key, value in annotations if key.startswith("cdi.k8s.io/")]
        or [path.removeprefix(MARKERS) for path in destinations if path.startswith(MARKERS)]
        or variables.get("DOCKER_RESOURCE_GPU", variables.get("NVIDIA_VISIBLE_DEVICES", "")).split(
            ","
        )
    )


def from_cdi(wanted):
    """Minor numbers by name, and the files to mount."""
    minors, files = {}, []
    specs = (file for directory in CDI_DIRECTORIES for file in directory.glob("*.json"))
    for document in (json.loads(file.read_text()) for file in specs):
        for device in (entry for entry in document["devices"] if entry["name"] in wanted):
            if device["name"] in minors:
                sys.exit("conflicting CDI devices")
            (node,) = device["containerEdits"]["deviceNodes"]
            minors[device["name"]] = int(node["path"].removeprefix("/dev/nvidia"))
            files += (mount["hostPath"] for mount in document["containerEdits"]["mounts"])
    if set(wanted) - minors.keys():
        sys.exit("unresolvable CDI devices")
    return minors, files


def inject(spec, minors, files):
    wanted, config = requests(spec), tomllib.loads(CONFIG.read_text() if CONFIG.exists() else "")
    if not config.get("accept-nvidia-visible-devices-envvar-when-unprivileged", True):
        return
    if config.get("nvidia-container-runtime", {}).get("mode") == "cdi":
        minors, files = from_cdi(wanted)
    spec["mounts"] += (
        {"source": str(file), "destination": f"/usr/lib/{Path(file).name}", "options": ["bind"]}
        for file in files
    )
    for minor in {minor for uuid, minor in minors.items() if uuid in wanted or "all" in wanted}:
        path = f"/dev/nvidia{minor}"
        device = {"type": "c", "major": os.major(Path(path).stat().st_rdev), "minor": minor}
        nodes = spec["linux"].setdefault("devices", [])
        if all(node["path"] != path for node in nodes):
            nodes.append(device | {"path": path})
        spec["linux"]["resources"]["devices"].append(device | {"allow": True, "access": "rw"})
    spec["process"]["env"].append(f"TOOLKIT_WAS_ASKED_FOR={','.join(wanted)}")


if __name__ == "__main__":
    _, table, runtime, *arguments = sys.argv
    if "create" in arguments:
        config = Path(arguments[arguments.index("--bundle") + 1], "config.json")
        document = json.loads(config.read_text())
        inject(document, json.loads(Path(table).read_text()), Path(table).parent.glob("libcuda*"))
        config.write_text(json.dumps(document))
    os.execvp(runtime, [runtime, *arguments])
