"""The lines that `rescue` prints."""

from typing import Literal

from msgspec import Struct, field

from nomad_gpu.cluster.rescue_rules import RescueCandidate
from nomad_gpu.cluster.rescue_waiting import WaitingAllocation
from nomad_gpu.cluster.status import holder_of
from nomad_gpu.health import reasons
from nomad_gpu.pool.holds import Holder

# "standing-still" says that rescue is paused, and "trouble" that Nomad cannot be read.
RescueEventKind = Literal[
    "moved",
    "would-move",
    "left",
    "not-moved",
    "not-replaced",
    "standing-still",
    "trouble",
    "watching",
]


class RescueEvent(Struct, frozen=True, omit_defaults=True):
    """One line of the command's output."""

    kind: RescueEventKind = field(name="event")
    message: str
    holder: Holder | None = None
    node: str | None = None
    gpu: str | None = None
    codes: tuple[str, ...] = ()


def paused(failed_at_once: int, max_failed: int) -> RescueEvent:
    return RescueEvent(
        "standing-still",
        f"standing still: {failed_at_once} GPUs have failed at once, which is more than "
        f"{max_failed}; find the cause, then drain their nodes or raise --max-failed",
    )


def on_failed_gpu(
    kind: RescueEventKind, candidate: RescueCandidate, verb: str, reason: str | None = None
) -> RescueEvent:
    holder, device = holder_of(candidate.allocation), candidate.device
    place = f"{'on' if kind == 'left' else 'off'} {device.uuid} on {device.node}"
    aside = f" ({reason})" if reason else ""
    message = f"{verb} {holder}, {place}{aside}: {device.description}"
    return RescueEvent(kind, message, holder, device.node, device.uuid, device.codes)


def while_waiting(
    kind: RescueEventKind, waiting: WaitingAllocation, verb: str, reason: str | None = None
) -> RescueEvent:
    holder, aside = holder_of(waiting.allocation), f" ({reason})" if reason else ""
    message = f"{verb} {holder}, which waits for a GPU on {waiting.node}{aside}"
    return RescueEvent(kind, message, holder, waiting.node, None, (reasons.WAITING_FOR_GPU.code,))
