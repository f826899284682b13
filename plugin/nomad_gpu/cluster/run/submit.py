"""Sends a job once, also when Nomad's answer is lost."""

import time

from nomad_gpu.api.nomad import RefusedError
from nomad_gpu.api.runs import JobDocument, RunClient, is_denial
from nomad_gpu.errors import Error

_OUTAGE_SECONDS = 60


def submit(nomad: RunClient, job: JobDocument) -> None:
    """A `RefusedError` means that there is no such job. After any other error there may be."""
    give_up_at, may_have_arrived = time.monotonic() + _OUTAGE_SECONDS, False
    while True:
        try:
            nomad.submit(job)
        except Error as error:
            failure = error
        else:
            return
        if is_denial(failure) and not may_have_arrived:
            raise failure
        try:
            may_have_arrived = nomad.job(nomad.namespace, job["ID"]) is not None
        except Error:
            may_have_arrived = True
        else:
            if may_have_arrived:
                return
            if isinstance(failure, RefusedError):
                raise failure
        if time.monotonic() > give_up_at:
            raise Error(f"cannot tell whether Nomad has the job {job['ID']}: {failure}")
        time.sleep(1)
