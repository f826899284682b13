"""A process that outlives the client, however that ends, and frees the job's GPUs."""

import fcntl
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from nomad_gpu.api.models import LIVE_STATUSES
from nomad_gpu.api.runs import RunClient, is_denial
from nomad_gpu.cluster.run.request import KEEP_LOGS
from nomad_gpu.errors import Error

_ARRIVAL_SECONDS = 30  # a job that was on its way when the client died arrives within this
_OUTAGE_SECONDS = 24 * 3600
_DENIED_SECONDS = 600  # after this, the token has expired or been revoked
_ENDING_SECONDS = 60  # from the stop of a job to the end of its tasks


class Watchdog:
    """Make it before any thread is started, since it forks."""

    def __init__(self, nomad: RunClient, job_id: str) -> None:
        reading, self._writing = os.pipe()
        if os.fork():
            os.close(reading)
            return
        try:
            reading = fcntl.fcntl(reading, fcntl.F_DUPFD, 3)  # it is 0 if stdin was closed
            _leave_the_terminal(keep=reading)
            news = b""
            while byte := os.read(reading, 1):  # until the client's end of the pipe is closed
                news = byte
            if news in (b"s", b"r"):
                stop_job(nomad, job_id, may_be_on_its_way=news == b"s")
                _end_keep_logs(nomad, job_id)
        finally:
            os._exit(0)

    def submitting(self) -> None:
        self._tell(b"s")

    def registered(self) -> None:
        self._tell(b"r")

    def refused(self) -> None:
        self._tell(b"-")

    def _tell(self, news: bytes) -> None:
        with suppress(BrokenPipeError):  # someone has killed the watchdog
            os.write(self._writing, news)


def stop_job(nomad: RunClient, job_id: str, *, may_be_on_its_way: bool = False) -> None:
    """Keeps trying through an outage. The job is not purged, so its logs and events remain."""
    arrives_by = time.monotonic() + (_ARRIVAL_SECONDS if may_be_on_its_way else 0)

    def is_stopped() -> bool:
        if not (job := nomad.job(nomad.namespace, job_id)):
            return time.monotonic() >= arrives_by
        if not job.stop:
            nomad.stop_job(job_id)
        return True

    _repeat(is_stopped, _OUTAGE_SECONDS, _DENIED_SECONDS)


def _end_keep_logs(nomad: RunClient, job_id: str) -> None:
    """Frees the GPUs a few seconds sooner, if the token may send signals."""

    def has_ended() -> bool:
        allocations, _ = nomad.allocations_of(job_id)
        live = [each for each in allocations if each.client_status in LIVE_STATUSES]
        for allocation in live:
            if allocation.task(KEEP_LOGS).state == "running":
                nomad.signal(allocation.id, KEEP_LOGS, "SIGTERM")
        return not live

    _repeat(has_ended, _ENDING_SECONDS, denied_seconds=0)


def _repeat(is_done: Callable[[], bool], seconds: float, denied_seconds: float) -> None:
    """Until it is done, the time is up, or the token has been denied for `denied_seconds`."""
    began = not_denied_at = time.monotonic()
    while (now := time.monotonic()) < began + seconds:
        try:
            if is_done():
                return
            not_denied_at = now
        except Error as error:
            if not is_denial(error):
                not_denied_at = now
            elif now >= not_denied_at + denied_seconds:
                return
        time.sleep(min(0.2 + (now - began) / 10, 10))


def _leave_the_terminal(keep: int) -> None:
    """So that signals to the client's group miss it, and nobody waits for a pipe that it holds."""
    os.setsid()
    # `kill` by name, or the end of a login session, reaches the client and this process together.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nothing, descriptor)
    os.closerange(3, keep)
    os.closerange(keep + 1, os.sysconf("SC_OPEN_MAX"))
