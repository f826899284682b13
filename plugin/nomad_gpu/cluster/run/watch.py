"""Reports each change of a job's allocation, through outages of Nomad."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from nomad_gpu.api.run_models import RunAllocation
from nomad_gpu.api.runs import RunClient, is_denial
from nomad_gpu.cluster.run import outcome
from nomad_gpu.cluster.run.request import SILENCE_SECONDS
from nomad_gpu.errors import Error

_T = TypeVar("_T")

_QUIET_SECONDS = 3  # a shorter outage is not worth a word
_DENIED_SECONDS = 300  # after this, the token has expired or been revoked


class EndedError(Error):
    """The job will not run, or can be followed no further."""


def changes(
    nomad: RunClient, job_id: str, say: Callable[[str], None]
) -> Iterator[RunAllocation | None]:
    """The allocation that has the command, or None while there is none. It ends in `EndedError`."""
    index, allocation, silent_since = 0, None, None
    while True:
        allocation, index = _through_outages(partial(_next, nomad, job_id, allocation, index), say)
        yield allocation
        if not (allocation and allocation.client_status == "unknown"):
            silent_since = None
        elif not silent_since:
            silent_since, limit = time.monotonic(), outcome.duration(SILENCE_SECONDS)
            say(f"{allocation.node_name} has stopped answering; it has {limit} to come back")
        elif time.monotonic() - silent_since > SILENCE_SECONDS:
            raise EndedError(f"the command was lost, with its node {allocation.node_name}")


def _next(
    nomad: RunClient, job_id: str, last: RunAllocation | None, index: int
) -> tuple[RunAllocation | None, int]:
    # Until there is an allocation, no change to one would tell that the job has been stopped.
    allocations, index = nomad.allocations_of(job_id, index, 20 if last else 2)
    if last and outcome.has_started(last):
        if not (same := [each for each in allocations if each.id == last.id]):
            raise EndedError("the command was lost: Nomad no longer knows its allocation")
        return same[0], index
    if allocation := outcome.current(allocations):
        return allocation, index
    job = nomad.job(nomad.namespace, job_id)
    if job and not job.stop and job.status != "dead":
        return None, index
    if allocation := outcome.current(nomad.allocations_of(job_id)[0]):  # it came just now
        return allocation, index
    raise EndedError("the job was stopped before the command started")


def _through_outages(request: Callable[[], _T], say: Callable[[str], None]) -> _T:
    failing_since, denied_since, has_said = None, None, False
    while True:
        try:
            answer = request()
        except EndedError:
            raise
        except Error as error:
            now = time.monotonic()
            failing_since = failing_since or now
            denied_since = (denied_since or now) if is_denial(error) else None
            if denied_since and now - denied_since > _DENIED_SECONDS:
                raise EndedError(f"cannot follow the job, which may run on: {error}") from None
            if now - failing_since > _QUIET_SECONDS and not has_said:
                say(f"{error.problem}; the job goes on, and this keeps trying")
                has_said = True
            time.sleep(min(0.2 + (now - failing_since) / 10, 5))
        else:
            if has_said:
                say("Nomad answers again")
            return answer
