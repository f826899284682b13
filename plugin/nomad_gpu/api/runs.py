"""The requests that `run` makes, on top of those that the other commands share."""

import json
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import urlencode

import msgspec

from nomad_gpu.api import exec_session, rights
from nomad_gpu.api.nomad import NomadClient, RefusedError
from nomad_gpu.api.run_models import LogFrame, Namespace, Plan, RunAllocation
from nomad_gpu.api.transport import DeniedError, StatusError
from nomad_gpu.errors import Error
from nomad_gpu.text import printable

_Answer = TypeVar("_Answer")
JobDocument = dict[str, Any]  # a job as Nomad has parsed it, to be sent back unchanged


def is_denial(error: Error) -> bool:
    """A server that has just started also denies valid tokens, until it has replayed its log."""
    return isinstance(error, RefusedError) and error.status == HTTPStatus.FORBIDDEN


class RunClient(NomadClient):
    """Acts in one namespace. Its name and the IDs of jobs must be safe in a URL."""

    def __init__(self, variables: Mapping[str, str], namespace: str, seconds: float = 30.0) -> None:
        super().__init__(variables, seconds)
        self.namespace = namespace

    def capabilities(self) -> set[str] | None:
        """The token's, in the namespace. None if ACLs are off, or no policy tells."""
        with suppress(RefusedError):
            if not self.has_management_token():
                policies = [self.policy(name) for name in self.policy_names()]
                if policies and all(policy.rules for policy in policies):
                    return rights.capabilities(policies, self.namespace)
        return None

    def default_node_pool(self) -> str:
        with suppress(RefusedError):
            pools = self._get(f"namespace/{self.namespace}", Namespace, "").node_pool_configuration
            if pools and pools.default:
                return pools.default
        return "default"

    def parse(self, hcl: str) -> JobDocument:
        """With every field that this version of Nomad knows, set or not."""
        return self._post("jobs/parse", {"JobHCL": hcl}, JobDocument)

    def plan(self, job: JobDocument) -> Plan:
        """What the scheduler would do with the job. Nothing is stored."""
        return self._post(f"job/{job['ID']}/plan", {"Job": job}, Plan)

    def submit(self, job: JobDocument) -> None:
        """Nomad refuses it if the ID is taken, so sending it again cannot run it again."""
        self._post("jobs", {"Job": job, "EnforceIndex": True, "JobModifyIndex": 0}, JobDocument)

    def stop_job(self, job_id: str) -> None:
        needs = self._needs("submit-job")
        self._request("DELETE", f"job/{job_id}", JobDocument, needs, namespace=self.namespace)

    def signal(self, allocation_id: str, task: str, name: str) -> None:
        path = f"client/allocation/{allocation_id}/signal"
        self._post(path, {"Task": task, "Signal": name}, object, "alloc-lifecycle")

    def allocations_of(
        self, job_id: str, after: int = 0, seconds: int = 1
    ) -> tuple[list[RunAllocation], int]:
        """Oldest first, and their index. It waits up to `seconds` for an index above `after`."""
        query = {"namespace": self.namespace, "index": str(after), "wait": f"{seconds}s"}
        found, headers = self._request(
            "GET",
            f"job/{job_id}/allocations",
            list[RunAllocation],
            self._needs("read-job"),
            **query,
        )
        found.sort(key=lambda allocation: allocation.create_index)
        return found, int(headers.get("X-Nomad-Index", 0))

    def log(
        self, allocation_id: str, task: str, stream: str, offset: int
    ) -> Generator[LogFrame, None, None]:
        """A task's "stdout" or "stderr" so far. `offset` counts from the oldest file that remains.

        It raises the errors of `Api`.
        """
        path = f"client/fs/logs/{allocation_id}"
        target = self._target(path, task=task, type=stream, origin="start", offset=str(offset))
        rest = b""
        with closing(self._api.stream(target)) as chunks:
            for chunk in chunks:
                # Nothing is between the frames, and no frame has a brace inside.
                *texts, rest = (rest + chunk).split(b"}")
                try:
                    frames = [msgspec.json.decode(text + b"}", type=LogFrame) for text in texts]
                except msgspec.DecodeError:
                    raise Error("the answer is not a log") from None
                yield from (frame for frame in frames if frame.data)
        if rest.strip():  # once the answer has begun, Nomad can only append an error's text
            raise Error("the log broke off")

    @contextmanager
    def execute(
        self, allocation_id: str, task: str, command: Sequence[str]
    ) -> Iterator[exec_session.Session]:
        """Starts a command on a terminal, inside a running task."""
        path = f"client/allocation/{allocation_id}/exec"
        target = self._target(path, task=task, tty="true", command=json.dumps(command))
        with self._api.upgrade(target, exec_session.handshake()) as connection:
            yield exec_session.Session(connection)

    def _post(
        self, path: str, document: object, answer_type: type[_Answer], needs: str = "submit-job"
    ) -> _Answer:
        """Unlike a GET's, the error has Nomad's own words: they say what is wrong with a job."""
        nomad = f"Nomad at {self._api}"
        try:
            body, _ = self._api.request("POST", self._target(path), document)
            return msgspec.json.decode(body or b"null", type=answer_type)
        except DeniedError:
            remedy = f"set NOMAD_TOKEN to a valid token that has {self._needs(needs)}"
            raise RefusedError(f"{nomad} denies access", remedy, 403) from None
        except StatusError as error:
            problem = printable(f"{nomad} refuses the request: {error.text or error}")
            raise RefusedError(problem, "", error.status) from None
        except (Error, msgspec.DecodeError) as error:
            raise Error(f"no answer from {nomad}: {error}") from None

    def _target(self, path: str, **query: str) -> str:
        return f"/v1/{path}?{urlencode(query | {'namespace': self.namespace} | self._region)}"

    def _needs(self, capability: str) -> str:
        return f'the capability {capability} in namespace "{self.namespace}"'
