"""Config for a Nomad agent that talks to nothing but itself."""

import json
import os
import socket
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

# Left on, these ask cloud metadata addresses and the host's Consul and Vault.
_FINGERPRINTERS_OFF = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault"


def base(folder: Path, ports: Mapping[str, int]) -> dict[str, Any]:
    return {
        "data_dir": str(folder / "data"),
        "plugin_dir": str(folder / "plugins"),
        "log_level": "info",
        "bind_addr": "127.0.0.1",
        "advertise": dict.fromkeys(ports, "127.0.0.1"),
        "ports": dict(ports),
        "disable_update_check": True,
        "server": {"enabled": True, "bootstrap_expect": 1},
        "client": {
            "enabled": True,
            "network_interface": "lo",
            "cpu_total_compute": 20000,  # virtual machines often hide their clock speed
            "options": {"fingerprint.denylist": _FINGERPRINTERS_OFF},
        },
        "consul": {
            "address": f"unix://{folder}/consul.sock",
            "auto_advertise": False,
            "server_auto_join": False,
            "client_auto_join": False,
        },
    }


def environment(folder: Path) -> dict[str, str]:
    foreign = ("NOMAD_", "CONSUL_", "VAULT_", "DOCKER_")
    kept = {key: value for key, value in os.environ.items() if not key.startswith(foreign)}
    # The Docker driver dials this even when it is not allowed to run.
    return kept | {"DOCKER_HOST": f"unix://{folder}/docker.sock"}


def free_ports() -> dict[str, int]:
    with ExitStack() as held:
        return {
            name: held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for name in ("http", "rpc", "serf")
        }


def plugin_hcl(label: str, config: Mapping[str, object]) -> str:
    lines = "".join(f"    {key} = {_value(value)}\n" for key, value in config.items())
    return f"plugin {json.dumps(label)} {{\n  config {{\n{lines}  }}\n}}\n"


def plugin_json(label: str, config: Mapping[str, object]) -> str:
    return _value({"plugin": {label: {"config": config}}})


def _value(value: object) -> str:
    """Nomad reads a plugin's strings as templates, and these are meant as text."""
    return json.dumps(value).replace("${", "$${").replace("%{", "%%{")
