"""Degrades a device that NVIDIA's runtime would not find, or would find wrong, in its CDI files.

The rule is doctor's, and a child process applies it. That costs most of a second, so the plugin
only watches the files that the last answer rests on, and asks again when one changes.
"""

import asyncio
import logging
import math
import sys
from asyncio.subprocess import PIPE
from contextlib import suppress

import msgspec

from nomad_gpu import files
from nomad_gpu.health import reasons
from nomad_gpu.health.reasons import Reason
from nomad_gpu.isolation.guard import config as guard_config
from nomad_gpu.isolation.reservation import alias
from nomad_gpu.node import events
from nomad_gpu.node.cdi_report import TOOLKIT_CONFIG, CdiReport, CdiRequest, stamp
from nomad_gpu.node.feed import Feed
from nomad_gpu.node.log_once import LogOnce
from nomad_gpu.node.snapshot import Snapshot
from nomad_gpu.nvml.process import import_paths

_LAUNCHER = (
    "import sys; sys.path[:] = sys.argv[1:]; from nomad_gpu.doctor.cdi_child import main; main()"
)
_SOCKETS = ("/var/run/docker.sock", "/run/podman/podman.sock")
_ENGINE_CONFIGS = ("/etc/docker/daemon.json", "/etc/containers/containers.conf")
_LOOK_SECONDS = 4.0  # just under the worker's heartbeat, whose wake-up each look shares
_CHILD_SECONDS = 60.0
# Some changes show in no file, such as Docker's reload. While something is wrong, the wait for the
# next answer doubles from the first of these.
_SOONEST_SECONDS, _LATEST_SECONDS = 60.0, 6 * 3600.0

log = logging.getLogger(__name__)


class CdiWatcher:
    def __init__(self, feed: Feed, agent_pid: int) -> None:
        self._feed, self._agent_pid = feed, agent_pid
        self._configs = (str(TOOLKIT_CONFIG), guard_config.path(), *_SOCKETS, *_ENGINE_CONFIGS)
        self._sources: dict[str, files.Stamp] = {}
        self._asked_about: object = None
        self._found: dict[str, Reason] = {}
        self._once = LogOnce(log)

    async def run(self) -> None:
        feed, looked_at, due_at, pause = self._feed, -math.inf, math.inf, _SOONEST_SECONDS
        while True:
            await feed.next_sample()
            snapshot, now = feed.snapshot, feed.now()
            if now - looked_at < _LOOK_SECONDS or snapshot.mode != "serving":
                continue
            looked_at, about = now, (self._request(snapshot), snapshot.inventory.driver)
            if about != self._asked_about or self._has_changed():
                pause = _SOONEST_SECONDS
            elif now < due_at:
                continue
            self._asked_about = about
            all_is_well = await self._check(about[0])
            due_at = feed.now() + (_LATEST_SECONDS if all_is_well else pause)
            pause = min(2 * pause, _LATEST_SECONDS)

    def _request(self, snapshot: Snapshot) -> CdiRequest:
        name, devices = alias(snapshot.inventory.gpus), (x.device for x in snapshot.pool.listed)
        wanted = {device.uuid: (name or device.uuid, device.gpu.minor) for device in devices}
        return CdiRequest(self._agent_pid, snapshot.settings.access, wanted)

    def _has_changed(self) -> bool:
        return any(stamp(path) != before for path, before in self._sources.items())

    async def _check(self, request: CdiRequest) -> bool:
        """Whether the answer is complete and finds nothing wrong."""
        configs, report = {path: stamp(path) for path in self._configs}, CdiReport()
        try:
            if request.devices and _may_use_cdi(request.access):
                report = await _ask_child(request)
        except (OSError, ValueError) as error:
            message, cause = "the CDI files cannot be checked", files.explain(error)
            self._once.log(logging.WARNING, message, error=cause or "it takes too long")
            report = CdiReport(None)
        if report.mistakes is None:  # the last answer stands
            self._sources = {path: stamp(path) for path in self._sources} | report.sources | configs
            return False
        self._sources = report.sources | configs
        before = self._found
        found = {key: reasons.CDI_STALE.about(cause=why) for key, why in report.mistakes.items()}
        if mended := before.keys() & request.devices.keys() - found.keys():
            log.info("containers can be given GPUs again", extra={"gpus": " ".join(sorted(mended))})
        if found != before:
            self._found = found
            self._feed.send(events.CdiChecked(found))
        return report.complete and not found


def _may_use_cdi(access: str) -> bool:
    """Spares the child on a node that has no sign of the toolkit, or of an engine to name it."""
    with suppress(OSError):
        if b".cdi" in files.read(guard_config.path()):
            return True
    return bool(stamp(TOOLKIT_CONFIG)) or (access != "guarded" and any(map(stamp, _SOCKETS)))


async def _ask_child(request: CdiRequest) -> CdiReport:
    """Raises OSError or ValueError."""
    command = sys.executable, "-I", "-S", "-c", _LAUNCHER, *import_paths()
    child = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, stderr=PIPE)
    try:
        async with asyncio.timeout(_CHILD_SECONDS):
            output, errors = await child.communicate(msgspec.json.encode(request))
    finally:
        with suppress(ProcessLookupError):
            child.kill()
    if child.returncode:
        last_line = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise ValueError(last_line or f"its process ended with status {child.returncode}")
    try:
        return msgspec.json.decode(output, type=CdiReport)
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from None
