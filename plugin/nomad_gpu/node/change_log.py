"""Logs what an operator should know of the change from one snapshot to the next."""

import logging
from itertools import combinations

from nomad_gpu.gpu import topology
from nomad_gpu.health import reasons
from nomad_gpu.health.reasons import Reason
from nomad_gpu.node.listing_health import ReasonsByListing
from nomad_gpu.node.log_once import LogOnce
from nomad_gpu.node.snapshot import Snapshot
from nomad_gpu.tasks import problems

log = logging.getLogger(__name__)


class ChangeLog:
    def __init__(self) -> None:
        self._once = LogOnce(log)

    def compare(self, before: Snapshot, after: Snapshot) -> None:
        if after.driver.problem != before.driver.problem and after.mode == "unavailable":
            log.warning("no usable GPUs: %s", after.driver.problem)
        if after.grants_problem and after.grants_problem != before.grants_problem:
            log.error("every GPU is unhealthy: %s", after.grants_problem)
        if after.holders_unknown != before.holders_unknown:
            _holders(before, after)
        if after.driver != before.driver and after.driver.scanned and not after.driver.pending:
            self._hardware(after)
        for job in after.outdated_jobs:
            if job not in before.outdated_jobs:
                details = {"task": job.task, "reason": f"it {job.what}; {job.remedy}"}
                log.warning("a job must change", extra=details)
        if after.degraded != before.degraded:
            _degraded(before, after)
        # Without a scan, the problem concerns the whole node, and has had its one line.
        if after.unhealthy != before.unhealthy and after.driver.scanned:
            _health(before, after)
        _shares(before.pool.on_demand.withdrawn, after.pool.on_demand.withdrawn)

    def _hardware(self, snapshot: Snapshot) -> None:
        """Logs, once each, what is odd about the GPUs or about the settings that name them."""
        once, gpus = self._once, snapshot.gpus_in_use
        for setting, entry in snapshot.unmatched:
            once.log(logging.WARNING, f"an entry of {setting} matches no GPU", entry, entry=entry)
        for gpu in gpus:
            if gpu.events is False:
                message = "the GPU gives no events, so its Xids go unseen but for the kernel's log"
                once.log(logging.INFO, message, gpu.uuid, gpu=gpu.uuid)
        pairs = combinations(gpus, 2)
        unknown = (f"{a.uuid}~{b.uuid}" for a, b in pairs if not topology.link(a, b).known)
        if new := " ".join(filter(once.is_new, unknown)):
            log.warning("links are unknown; only what was read counts", extra={"pairs": new})
        for name, reason in snapshot.unoffered.items():
            message = "a GPU has nothing to offer"
            once.log(logging.WARNING, message, (name, reason), card=name, reason=reason)
        for index, reason in snapshot.driver.unidentified.items():
            message = "a GPU cannot be identified"
            once.log(logging.WARNING, message, (index, reason), gpu_index=index, reason=reason)


def _holders(before: Snapshot, after: Snapshot) -> None:
    reason = after.holders_unknown
    if not reason:
        if before.holders_unknown != problems.STATE_DB_NOT_READ:
            log.info("who holds the GPUs is known again")
    elif after.settings.placement == "best-linked" or after.pool.slots.gpus:
        log.warning("who holds the GPUs is unknown, so none is chosen for its links: %s", reason)
    elif reason != problems.NO_STATE_DB:  # dev mode is no surprise
        log.warning("who holds the GPUs is unknown: %s", reason)


def _degraded(before: Snapshot, after: Snapshot) -> None:
    earlier = _by_uuid(before.degraded)
    for uuid, current in _by_uuid(after.degraded).items():
        for reason in current:
            if reason not in earlier.get(uuid, ()):
                details = {"gpu": uuid, "code": reason.code, "reason": reason}
                log.warning("GPU is degraded", extra=details)


def _health(before: Snapshot, after: Snapshot) -> None:
    earlier, unhealthy = _by_uuid(before.out_of_service), _by_uuid(after.out_of_service)
    for uuid, current in unhealthy.items():
        if current != earlier.get(uuid):
            details = {"gpu": uuid, "code": reasons.codes(current), "reason": reasons.join(current)}
            log.warning("GPU is unhealthy", extra=details)
    offered = {listed.device.uuid for listed in after.pool.listed}
    if recovered := offered & earlier.keys() - unhealthy.keys():
        log.info("GPUs are healthy", extra={"gpus": " ".join(sorted(recovered))})


def _shares(before: frozenset[str], after: frozenset[str]) -> None:
    for uuid in after - before:
        log.info("GPU is kept for tasks by the GiB", extra={"gpu": uuid})
    for uuid in before - after:
        log.info("GPU is no longer kept for tasks by the GiB", extra={"gpu": uuid})


def _by_uuid(by_listing: ReasonsByListing) -> dict[str, tuple[Reason, ...]]:
    """The log speaks of devices, so that a change of listing repeats no line."""
    by_uuid: dict[str, tuple[Reason, ...]] = {}
    for key, each in by_listing.items():
        by_uuid[key.uuid] = tuple(dict.fromkeys(by_uuid.get(key.uuid, ()) + each))
    return by_uuid
