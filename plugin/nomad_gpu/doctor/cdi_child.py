"""Makes doctor's check of the CDI files for the running plugin, which starts it as a child.

The check reads HCL and YAML and asks the engines over HTTP. The plugin would keep those libraries
in memory for months.
"""

import os
import sys

import msgspec

from nomad_gpu.agent import discover, docker
from nomad_gpu.agent.config import AgentConfig
from nomad_gpu.doctor.checks import toolkit
from nomad_gpu.doctor.facts import engines
from nomad_gpu.node.cdi_report import CdiReport, CdiRequest, stamp

_ENGINE_SECONDS = 10.0


def main() -> None:
    """The entry point. Plugins of earlier releases call it too, so its name stays."""
    request = msgspec.json.decode(sys.stdin.buffer.read(), type=CdiRequest)
    agent = discover.by_pid(request.agent_pid)
    sys.stdout.buffer.write(msgspec.json.encode(report(request, agent.config if agent else None)))


def report(request: CdiRequest, config: AgentConfig | None) -> CdiReport:
    """This process has the agent's user and environment, so it sees what Nomad's drivers see."""
    config = config or AgentConfig()
    socket = docker.endpoint(config, None).removeprefix("unix://")
    sources = {socket: stamp(socket)}
    facts = engines.gather_runtimes(config, None, _ENGINE_SECONDS, os.geteuid())
    complete = not any(engine and engine.error for engine in (facts.docker, facts.podman))
    if not toolkit.needs_cdi_files(facts, request.access):
        return CdiReport({} if complete else None, sources, complete)
    sources |= facts.toolkit.sources
    # NVIDIA's runtime is root, and reads what is closed to an agent that is not.
    if any(seen and not os.access(path, os.R_OK) for path, seen in facts.toolkit.sources.items()):
        return CdiReport({}, sources, complete)
    mistakes = {
        uuid: mistake.replace("{}", "it", 1)
        for uuid, (name, minor) in request.devices.items()
        if (mistake := toolkit.cdi_mistake(facts.toolkit, name, minor))
    }
    return CdiReport(mistakes, sources, complete)
