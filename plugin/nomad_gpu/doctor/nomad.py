"""Asks Nomad what the agent was started with, and what the scheduler knows of its node."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from nomad_gpu.agent import config, locate
from nomad_gpu.agent.api import Api, DeniedError, TlsError
from nomad_gpu.agent.config import Config
from nomad_gpu.errors import Error
from nomad_gpu.gpu.groups import VENDOR

_NOT_NOMAD = "the answer is not Nomad's"
_WRONG_SHAPE = (AttributeError, KeyError, TypeError)


class Trouble(Struct, frozen=True):
    kind: Literal["unreachable", "denied", "tls"]
    reason: str


class Node(Struct, frozen=True):
    status: str
    eligible: bool
    devices: dict[str, str | None]  # NVIDIA's, by ID: None, or why it is unhealthy


class Nomad(Struct, frozen=True):
    address: str  # without any password
    trouble: Trouble | None = None
    config: Config | None = None  # None if no agent answers, or some other agent does
    node: Node | None = None
    node_trouble: Trouble | None = None


def look(written: Config | None, folder: Path, guessed: bool, seconds: float) -> Nomad:
    """NOMAD_ADDR often names a server elsewhere, whose config says nothing of this machine.

    `folder` is the agent's working directory, and `guessed` says that `written` may not be its.
    """
    address = os.environ.get("NOMAD_ADDR") or (written or Config()).address
    api = Api(address, os.environ, seconds)
    found, node_id = Nomad(str(api)), _stored_node_id(written)
    try:
        answer = api.get("/v1/agent/self")
        reported = config.from_report(answer["config"])
        reported = replace(reported, files=tuple(str(folder / file) for file in reported.files))
        if api.local and _is_same(reported, None if guessed else written):
            found = replace(found, config=reported)
            node_id = answer["stats"].get("client", {}).get("node_id")
    except (Error, *_WRONG_SHAPE) as error:
        found = replace(found, trouble=_trouble(error))
        if not isinstance(error, DeniedError):  # a token may well cover nodes but not agents
            return found
    if not node_id:
        return found
    try:
        return replace(found, node=_node(api.get(f"/v1/node/{node_id}?stale")))
    except (Error, *_WRONG_SHAPE) as error:
        return replace(found, node_trouble=_trouble(error))


def _is_same(reported: Config, written: Config | None) -> bool:
    if written and written.files:
        return locate.overlap(reported, written)
    # A tunnel or a container can put another machine's agent on a local port.
    return not reported.files or not all(map(_is_absent, reported.files))


def _is_absent(file: str) -> bool:
    try:
        os.lstat(file)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


def _stored_node_id(written: Config | None) -> str | None:
    with suppress(OSError, ValueError):
        if written and written.client_folder:
            text = (written.client_folder / "client-id").read_text().strip()
            return text if re.fullmatch("[0-9a-f-]{36}", text) else None
    return None


def _node(node: Any) -> Node:
    groups = (node["NodeResources"] or {}).get("Devices") or ()
    devices = {
        one["ID"]: None if one["Healthy"] else one["HealthDescription"] or "no reason is given"
        for group in groups
        if group["Vendor"] == VENDOR
        for one in group["Instances"] or ()
    }
    return Node(node["Status"], node["SchedulingEligibility"] == "eligible", devices)


def _trouble(error: Exception) -> Trouble:
    if isinstance(error, DeniedError):
        return Trouble("denied", str(error))
    if isinstance(error, TlsError):
        return Trouble("tls", str(error))
    return Trouble("unreachable", str(error) if isinstance(error, Error) else _NOT_NOMAD)
