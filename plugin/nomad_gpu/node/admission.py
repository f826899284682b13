"""Decides a Reserve: serves it, makes it wait, or refuses it with the reason."""

import asyncio
import logging
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import chain, count

from nomad_gpu.errors import Error
from nomad_gpu.gpu import reasons
from nomad_gpu.gpu.devices import Device
from nomad_gpu.gpu.ledger import NOTICE_SECONDS
from nomad_gpu.gpu.reasons import Reason
from nomad_gpu.node import verdicts
from nomad_gpu.node.node import Node
from nomad_gpu.node.store import DISK_SECONDS

# Longer than eight GPUs take to attach, and than Nomad's default max_kill_timeout of 30 s.
PASSING_SECONDS = 60.0

_PASSING = {why.code for why in (reasons.NOT_READ, reasons.FABRIC_NOT_READY, reasons.STILL_HELD)}
_LOOK_SECONDS = 0.5

log = logging.getLogger(__name__)


class Wait:
    def __init__(self, asked: float) -> None:
        self._asked = asked
        self._failed: float | None = None

    def is_over(self, hindrances: Iterable[Reason], now: float) -> bool:
        if all(why.code in _PASSING for why in hindrances):
            self._failed = None
            return now - self._asked >= PASSING_SECONDS
        # A batch job is retried once, 5 s after a refusal. By then the servers must know of the
        # fault, or they would put it back on the same GPU.
        self._failed = now if self._failed is None else self._failed
        return now - self._failed >= NOTICE_SECONDS


async def admit(node: Node, device_ids: Collection[str]) -> dict[str, Device]:
    """The devices by ID, once they are fit for a task and their booking is on disk."""
    if not node.settings.enabled:
        raise Error(str(reasons.DISABLED))
    wait = Wait(time.monotonic())
    await node.read_holders(reserving=device_ids)
    for look in count():
        if not (found := verdicts.hindrances(node.state, device_ids)):
            break
        said = ". ".join(f"{uuid}: {reasons.join(why)}" for uuid, why in found.items())
        if not look:
            log.info("a reservation waits", extra={"reason": said})
        if wait.is_over(chain(*found.values()), time.monotonic()):
            log.warning("a reservation is refused", extra={"reason": said})
            node.refuse(device_ids)
            raise Error(said)
        await asyncio.sleep(_LOOK_SECONDS)
        await node.read_holders()
    devices = node.reserve(device_ids)
    await _store(node)
    return devices


async def _store(node: Node) -> None:
    """A disk that fails costs no task its GPU. The booking stands in memory until it can be
    written, and Nomad's own state file has it too."""
    with suppress(TimeoutError):
        async with asyncio.timeout(DISK_SECONDS):
            if not node.store or await node.store.flush():
                return
    log.warning("a reservation is served, though its booking is not yet in state_dir")
