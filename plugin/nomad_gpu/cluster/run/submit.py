"""Sends a job once, also when Nomad's answer is lost."""

import time
from http import HTTPStatus

from nomad_gpu.api.nomad import RefusedError
from nomad_gpu.api.runs import JobDocument, RunClient
from nomad_gpu.errors import Error

_OUTAGE_SECONDS = 60


def submit(nomad: RunClient, job: JobDocument) -> None:
    """A `RefusedError` means that there is no such job. After any other error there may be."""
    give_up_at = time.monotonic() + _OUTAGE_SECONDS
    while True:
        try:
            nomad.submit(job)
        except Error as error:
            failure = error
        else:
            return
        try:
            if nomad.job(nomad.namespace, job["ID"]):
                return
            is_final = isinstance(failure, RefusedError)
        except Error as error:
            is_final = isinstance(error, RefusedError) and error.status == HTTPStatus.FORBIDDEN
        if is_final:
            raise failure
        if time.monotonic() > give_up_at:
            raise Error(f"cannot tell whether Nomad has the job {job['ID']}: {failure}")
        time.sleep(1)
