"""One method for each request that the cluster commands make. Each failure has a remedy."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http import HTTPStatus
from threading import Lock
from typing import Any, TypeVar
from urllib.parse import quote, urlencode
from uuid import uuid4

import msgspec

from nomad_gpu.api import acl, nesting
from nomad_gpu.api.jobs import Deployment, Job, JobSummary, JobVersions
from nomad_gpu.api.models import (
    LIVE_STATUSES,
    Allocation,
    Evaluation,
    NodeStats,
    NomadNode,
    Servers,
)
from nomad_gpu.api.transport import Api, ClosedError, DeniedError, StatusError, TlsError
from nomad_gpu.errors import Error

_Answer = TypeVar("_Answer")
_Key = TypeVar("_Key")
_Item = TypeVar("_Item", NomadNode, Allocation, Evaluation)

NODES_PER_PAGE = 100  # a node that offers its GPUs by the GiB takes up to 1 MB
ITEMS_PER_PAGE = 1000  # of allocations or evaluations
RETRY_SECONDS = 10.0  # for how long a request is repeated while Nomad has too many connections
_NODES_PER_FILTER = 100  # which keeps a URL under the 8 KB that proxies allow
_PARALLEL_REQUESTS = 16
# What a request needs of the token, for the message when it is denied.
_READ_NODES = 'node { policy = "read" }'
_READ_JOBS = "the capability read-job"
_STOP_ALLOCATIONS = "the capability alloc-lifecycle"
_TLS_REMEDY = (
    "check NOMAD_ADDR, NOMAD_CACERT, NOMAD_CLIENT_CERT, NOMAD_CLIENT_KEY and NOMAD_TLS_SERVER_NAME"
)


class RefusedError(Error):
    """Nomad was reached, and answered with the HTTP status `status` instead of 200."""

    def __init__(self, problem: str, remedy: str, status: int) -> None:
        super().__init__(problem, remedy)
        self.status = status


class UnreadableError(Error):
    """The answer is not what was asked for."""


class BusyError(Error):
    """Nomad keeps turning connections away, because it has too many from this address."""


class NomadClient:
    """The cluster that NOMAD_ADDR and NOMAD_REGION name in `variables`."""

    def __init__(self, variables: Mapping[str, str], seconds: float = 30.0) -> None:
        self._api = Api(variables.get("NOMAD_ADDR") or "http://127.0.0.1:4646", variables, seconds)
        self._region = {"region": region} if (region := variables.get("NOMAD_REGION")) else {}
        self._retrying = Lock()

    def nodes(self) -> Iterator[NomadNode]:
        return self._list("nodes", list[NomadNode], _READ_NODES, NODES_PER_PAGE, resources="true")

    def node(self, node_id: str) -> NomadNode | None:
        """With its attributes and meta, which `nodes` lacks. None if there is no such node."""
        return self._find(f"node/{_escape(node_id)}", NomadNode, _READ_NODES)

    def server_versions(self) -> list[str]:
        """Of this region's servers, since any of them may run the scheduler."""
        servers = self._get("agent/members", Servers, _READ_NODES)
        region = self._region.get("region", servers.server_region)
        return [
            server.tags.build
            for server in servers.members or ()
            if server.tags.region == region and server.status != "left"
        ]

    def nodes_index(self) -> str:
        """A value that changes whenever any node does. It costs far less than `nodes`."""
        _, headers = self._request("GET", "nodes", list[NomadNode], _READ_NODES, per_page="1")
        return headers.get("X-Nomad-Index", "")

    def allocations(self) -> Iterator[Allocation]:
        """The live allocations of every namespace that the token may read, without task states."""
        live = " or ".join(f'ClientStatus == "{status}"' for status in LIVE_STATUSES)
        query = {"namespace": "*", "resources": "true", "task_states": "false", "filter": live}
        return self._list("allocations", list[Allocation], _READ_JOBS, ITEMS_PER_PAGE, **query)

    def allocations_on(self, node_ids: Collection[str]) -> Iterator[Allocation]:
        """These nodes' allocations, ended ones too, with their task states.

        A node's own list would not do: it has a copy of the job in each, and has no pages.
        """
        distinct = sorted(set(node_ids))
        for start in range(0, len(distinct), _NODES_PER_FILTER):
            pattern = "|".join(distinct[start : start + _NODES_PER_FILTER])
            query = {"namespace": "*", "resources": "true", "filter": f'NodeID matches "{pattern}"'}
            yield from self._list(
                "allocations", list[Allocation], _READ_JOBS, ITEMS_PER_PAGE, **query
            )

    def waiting_evaluations(self) -> Iterator[Evaluation]:
        """Those of jobs that are queued for the scheduler, and then those that it has blocked."""
        for status in ("pending", "blocked"):
            query = {"namespace": "*", "status": status}
            listed = self._list(
                "evaluations", list[Evaluation], _READ_JOBS, ITEMS_PER_PAGE, **query
            )
            yield from (each for each in listed if each.is_waiting)

    def evaluation(self, namespace: str, eval_id: str) -> Evaluation | None:
        """None if Nomad has forgotten it."""
        path = f"evaluation/{_escape(eval_id)}"
        return self._find(path, Evaluation, _READ_JOBS, namespace=namespace)

    def evaluations(self, job: Job) -> list[Evaluation]:
        path = f"job/{_escape(job.id)}/evaluations"
        return self._get(path, list[Evaluation], _READ_JOBS, namespace=job.namespace)

    def job(self, namespace: str, job_id: str) -> Job | None:
        """None if there is no such job."""
        path = f"job/{_escape(job_id)}"
        if "/" not in job_id:
            return self._find(path, Job, _READ_JOBS, namespace=namespace)
        # Nomad takes the ID "nlp/evaluate" for a request to evaluate the job "nlp", and so with
        # some twenty words. Only a longer path reaches such a job, and its answer is larger.
        with suppress(RefusedError, UnreadableError):
            job = self._get(path, Job, _READ_JOBS, namespace=namespace)
            if job.id == job_id:
                return job
        found = self._find(f"{path}/versions", JobVersions, _READ_JOBS, namespace=namespace)
        return found.versions[0] if found and found.versions else None

    def groups_with_canaries(self, job: Job) -> set[str]:
        """The task groups of this version of the job whose canaries have yet to be promoted."""
        path, answer_type = f"job/{_escape(job.id)}/deployments", list[Deployment]
        return {
            name
            for deployment in self._get(path, answer_type, _READ_JOBS, namespace=job.namespace)
            for name, state in (deployment.task_groups or {}).items()
            if deployment.job_version == job.version
            and state.desired_canaries
            and not state.promoted
        }

    def queued(self, job: Job) -> dict[str, int]:
        """How many allocations of each task group wait to be placed now.

        A blocked evaluation cannot tell: it keeps the counts of the time when it was made.
        """
        path = f"job/{_escape(job.id)}/summary"
        summary = self._get(path, JobSummary, _READ_JOBS, namespace=job.namespace).summary
        return {group: counts.queued for group, counts in (summary or {}).items()}

    def stats(self, node_id: str) -> NodeStats:
        """The node's device stats, which are empty if the node does not answer."""
        try:
            return self._get("client/stats", NodeStats, _READ_NODES, node_id=node_id)
        except BusyError:
            raise
        except Error:
            return NodeStats()

    def stop(self, allocation: Allocation) -> str:
        """Stops it without `reschedule`, so that its replacement costs the job no attempt.

        Returns the ID of the evaluation that will place the replacement.
        """
        path, namespace = f"allocation/{_escape(allocation.id)}/stop", allocation.namespace
        answer, _ = self._request(
            "POST", path, dict[str, Any], _STOP_ALLOCATIONS, namespace=namespace
        )
        return str(answer.get("EvalID"))

    def has_management_token(self) -> bool:
        try:
            return self._get("acl/token/self", dict[str, Any], "").get("Type") == "management"
        except RefusedError:  # as for a workload identity, which is no ACL token
            return False

    def policy_names(self) -> list[str]:
        """Of the ACL policies that the token has."""
        return [policy.name for policy in self._get("acl/policies", list[acl.AclPolicy], "")]

    def policy(self, name: str) -> acl.AclPolicy:
        return self._get(f"acl/policy/{_escape(name)}", acl.AclPolicy, "")

    def sees_every_job(self) -> bool:
        """Whether the token may read jobs in every namespace.

        Nomad silently leaves other namespaces out of its lists, so only the policies can tell.
        """
        if self.has_management_token():
            return True
        try:
            if policies := [self.policy(name) for name in self.policy_names()]:
                return acl.reads_every_namespace(policies)
        except RefusedError as error:
            if error.status == 400:  # ACLs are off
                return True
        # Older servers do not show a workload identity its policies. Only a rule for "*" lets it
        # read a namespace that nobody has named.
        try:
            self._get("allocations", list[Allocation], _READ_JOBS, namespace=str(uuid4()))
        except RefusedError:
            return False
        return True

    def _list(
        self, path: str, page_type: type[list[_Item]], needs: str, per_page: int, **query: str
    ) -> Iterator[_Item]:
        """Each item of a list once, read a page at a time.

        Some releases of Nomad compare page tokens as text, and so can return to an earlier page.
        When a token repeats, the whole list is read in one request.
        """
        paging = {"per_page": str(per_page)}
        seen_tokens, seen_ids = set[str](), set[str]()
        while True:
            page, headers = self._request("GET", path, page_type, needs, **query, **paging)
            new_items = [item for item in page if item.id not in seen_ids]
            seen_ids.update(item.id for item in new_items)
            yield from new_items
            if not (paging and (token := headers.get("X-Nomad-NextToken"))):
                return
            paging = {} if token in seen_tokens else paging | {"next_token": token}
            seen_tokens.add(token)

    def _find(
        self, path: str, answer_type: type[_Answer], needs: str, **query: str
    ) -> _Answer | None:
        try:
            return self._get(path, answer_type, needs, **query)
        except RefusedError as error:
            if error.status == 404:
                return None
            raise

    def _get(self, path: str, answer_type: type[_Answer], needs: str, **query: str) -> _Answer:
        return self._request("GET", path, answer_type, needs, **query)[0]

    def _request(
        self, method: str, path: str, answer_type: type[_Answer], needs: str, **query: str
    ) -> tuple[_Answer, Mapping[str, str]]:
        """The decoded answer and its headers. `needs` names the right that the token must have."""
        nomad, target = f"Nomad at {self._api}", f"/v1/{path}?{urlencode(query | self._region)}"
        try:
            body, headers = self._send(method, target)
            return nesting.decode(body, answer_type), headers
        except DeniedError:
            remedy = f"set NOMAD_TOKEN to a valid token that has {needs}"
            raise RefusedError(f"{nomad} denies access", remedy, 403) from None
        except StatusError as error:
            if error.status == HTTPStatus.TOO_MANY_REQUESTS:
                problem = f"{nomad} has too many connections from this address (HTTP status 429)"
                remedy = "close some, or raise limits.http_max_conns_per_client in its config"
                raise BusyError(problem, remedy) from None
            remedy = "check NOMAD_ADDR and NOMAD_REGION, and that the servers have a leader"
            raise RefusedError(f"{nomad} fails: {error}", remedy, error.status) from None
        except TlsError as error:
            raise Error(f"cannot reach {nomad}: {error}", _TLS_REMEDY) from None
        except Error as error:
            remedy = "check NOMAD_ADDR, and that it runs"
            raise Error(f"cannot reach {nomad}: {error}", remedy) from None
        except (msgspec.DecodeError, UnicodeError):
            problem = f"the answer from {self._api} is not Nomad's"
            raise UnreadableError(problem, "check NOMAD_ADDR") from None

    def _send(self, method: str, target: str) -> tuple[bytes, Mapping[str, str]]:
        """Repeats a GET that Nomad turns away for having too many connections from this address.

        Nomad then answers 429, or just closes the connection (`connLimiter`, in
        command/agent/http.go). A stop is not repeated, since the facts behind it may go stale.
        """
        give_up_at, pause = time.monotonic() + RETRY_SECONDS, 0.02
        refusal: Error | None = None
        while True:
            # Holding back all other requests during the pause leaves a connection for this one.
            with self._retrying:
                if refusal and time.monotonic() < give_up_at:
                    time.sleep(pause := min(pause * 2, 0.5))
            try:
                return self._api.request(method, target)
            except ClosedError as error:
                refusal = refusal or error  # a 429 says more
            except StatusError as error:
                if error.status != HTTPStatus.TOO_MANY_REQUESTS:
                    raise
                refusal = error
            if method != "GET" or time.monotonic() >= give_up_at:
                raise refusal


def in_parallel(request: Callable[[_Key], _Answer], keys: Iterable[_Key]) -> dict[_Key, _Answer]:
    """Calls `request` once for each distinct key, several at a time, and keeps the keys' order."""
    distinct = list(dict.fromkeys(keys))
    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
        return dict(zip(distinct, pool.map(request, distinct), strict=True))


def _escape(path_segment: str) -> str:
    return quote(path_segment, safe="", errors="surrogateescape")
