"""Says why a job waits, and for how long it has."""

import time
from collections.abc import Callable
from threading import Event
from typing import TypeVar

from nomad_gpu.api.models import PlacementFailure
from nomad_gpu.api.run_models import RunAllocation
from nomad_gpu.api.runs import RunClient, is_denial
from nomad_gpu.cluster import reports
from nomad_gpu.cluster.run import outcome
from nomad_gpu.cluster.run.request import MAIN, Request
from nomad_gpu.errors import Error
from nomad_gpu.health import reasons

_T = TypeVar("_T")

_NOT_WAITING = ("placed", "not-running")
_FIRST_SECONDS = 2  # most jobs start sooner
_MAX_PAUSE_SECONDS = 60  # on a large cluster, one explanation reads many MB
_REPEAT_SECONDS = 60  # an unchanged reason comes again after this, or half of the wait so far


class Narrator:
    def __init__(self, nomad: RunClient, request: Request, say: Callable[[str], None]) -> None:
        self._nomad, self._request, self._say = nomad, request, say
        self._began, self._over, self._last_reason = time.monotonic(), Event(), ""
        self.allocation: RunAllocation | None = None

    def narrate(self) -> None:
        """Returns after `stop`."""
        repeat_at, pause = 0.0, float(_FIRST_SECONDS)
        while not self._over.wait(pause):
            try:
                reason = self._on_node(self.allocation) if self.allocation else self._for_node()
            except Error:  # the follower reports an outage
                reason = ""
            waited = self._waited()
            is_news = reason != self._last_reason or waited >= repeat_at
            if reason and is_news and not self._over.is_set():
                self._say(f"{self._request.job_id} has waited {outcome.duration(waited)}: {reason}")
                self._last_reason, repeat_at = reason, waited + max(waited / 2, _REPEAT_SECONDS)
            pause = min(_FIRST_SECONDS + waited / 10, _MAX_PAUSE_SECONDS)

    def stop(self, *, started_on: str | None = None) -> None:
        if started_on and self._last_reason and not self._over.is_set():
            self._say(f"started on {started_on} after {outcome.duration(self._waited())}")
        self._over.set()

    def _waited(self) -> float:
        return time.monotonic() - self._began

    def _for_node(self) -> str:
        nomad, key = self._nomad, (self._request.namespace, self._request.job_id)
        if report := _if_allowed(lambda: reports.job_report(nomad, *key)):
            waiting = (each for _, each in report.explanations if each.cause not in _NOT_WAITING)
            return ". ".join(words for each in waiting for words in each.statements)
        job = nomad.job(*key)
        failed = [each for each in nomad.evaluations(job) if each.failures] if job else []
        latest = max(failed, key=lambda evaluation: evaluation.modify_index, default=None)
        failure = latest and (latest.failures or {}).get(MAIN)
        return _by_the_scheduler(failure, self._request) if failure else ""

    def _on_node(self, allocation: RunAllocation) -> str:
        events = allocation.task(MAIN).events
        state = events[-1].display_message if events else "the node has yet to take it"
        if self._request.gib and _if_allowed(lambda: _waits_for_gpu(self._nomad, allocation)):
            state = reasons.WAITING_FOR_GPU.what
        return f"on {allocation.node_name}: {state}"


def _if_allowed(read: Callable[[], _T]) -> _T | None:
    """None if the token may not read nodes."""
    try:
        return read()
    except Error as error:
        if not is_denial(error):
            raise
        return None


def _waits_for_gpu(nomad: RunClient, allocation: RunAllocation) -> bool:
    """Whether the plugin keeps the task waiting, which it says in the descriptions of its IDs."""
    on_node = nomad.allocations_on([allocation.node_id])
    own = {key for each in on_node if each.id == allocation.id for _, _, key in each.devices}
    node = nomad.node(allocation.node_id)
    return any(
        instance.id in own and instance.is_waiting
        for group in (node.groups if node else ())
        for instance in group.instances or ()
    )


def _by_the_scheduler(failure: PlacementFailure, request: Request) -> str:
    if short := [*(failure.dimension_exhausted or ()), *(failure.quota_exhausted or ())]:
        return f"the nodes that suit it are busy ({', '.join(sorted(short))})"
    ruled_out = ", ".join(sorted(failure.constraint_filtered or ())) or "none is ready"
    return (
        f"no node offers {request.gpus_in_words} now ({ruled_out}); "
        "only a token that may read nodes can tell whether one will"
    )
