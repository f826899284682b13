"""HTTP requests to Nomad or Docker, with the address, TLS, token and proxy that `nomad` would use.

No redirect is followed, since it could take the token to another host. No error quotes a token or
a password. httpx reads nothing from the environment or from ~/.netrc by itself.
"""

import json
import ssl
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from ipaddress import ip_address
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

import httpcore
import httpx

from nomad_gpu.api import proxy, tls
from nomad_gpu.api.deadline import Deadline
from nomad_gpu.api.tls import TlsError
from nomad_gpu.errors import Error, NotFoundError

__all__ = ["Api", "ClosedError", "DeniedError", "StatusError", "TlsError"]

_MAX_BODY_BYTES = 2**27
_MAX_QUOTED_BYTES = 1000
_CLOSED = (BrokenPipeError, ConnectionResetError, ssl.SSLEOFError)
_MALFORMED = "the address or the token is malformed"


class DeniedError(Error):
    """The server refuses our token, or the permissions of its Unix socket keep us out."""


class ClosedError(Error):
    """The server took the connection, and ended it without an answer."""


class StatusError(Error):
    """The server answers with an HTTP status that no other error covers."""

    def __init__(self, status: int, body: bytes = b"") -> None:
        super().__init__(f"it answers with HTTP status {status}")
        self.status = status
        self.text = " ".join(body[:_MAX_QUOTED_BYTES].decode(errors="replace").split())


class Api:
    """One HTTP server, at an http://, https:// or unix:// address.

    Each request has a connection of its own and reads the certificates again, so a command that
    runs for months picks up renewed ones.
    """

    def __init__(
        self, address: str, variables: Mapping[str, str], seconds: float, *, any_name: bool = False
    ) -> None:
        """`variables` is an environment as for the `nomad` command, with NOMAD_TOKEN and the like.

        Its proxy settings count only if it has NOMAD_ADDR. Any other address is that of an agent
        or a Docker daemon on this machine.

        `seconds` limits each request as a whole. With `any_name`, the server's certificate need
        not name the address.
        """
        self._address = address.strip()
        self._variables = variables
        self._seconds = seconds
        self._any_name = any_name
        self.local = False  # whether the last successful answer came from this machine

    def __str__(self) -> str:
        """The address, without any login or query."""
        scheme, separator, rest = self._address.rpartition("://")
        return scheme + separator + rest.rpartition("@")[2].partition("?")[0]

    def get(self, path: str) -> Any:
        """The decoded JSON at `path`."""
        try:
            return json.loads(self.request("GET", path)[0])
        except ValueError:
            raise Error("the answer is not JSON") from None

    def request(
        self, method: str, path: str, document: object = None
    ) -> tuple[bytes, Mapping[str, str]]:
        """The body and headers of an answer with status 200. Any other outcome is an `Error`.

        `document` is sent as JSON.
        """
        deadline = Deadline(self._seconds)
        extensions = {"trace": deadline.trace}
        with (
            self._connection() as (client, is_local),
            deadline,
            client.stream(method, path, json=document, extensions=extensions) as response,
        ):
            local = is_local(response)
            body = _read_limited(response)
        _check(response.status_code, body)
        self.local = local
        return body, response.headers

    def stream(self, path: str) -> Generator[bytes, None, None]:
        """The body at `path`, as it comes. It may have any size, and only each wait is limited."""
        with self._connection() as (client, _), client.stream("GET", path) as response:
            if response.status_code != HTTPStatus.OK:
                _check(response.status_code, _read_limited(response))
            yield from response.iter_raw()

    @contextmanager
    def upgrade(self, path: str, headers: Mapping[str, str]) -> Iterator[httpcore.NetworkStream]:
        """The connection, once the server has switched it to the protocol that `headers` name."""
        with (
            self._connection() as (client, _),
            client.stream("GET", path, headers=headers) as response,
        ):
            if response.status_code != HTTPStatus.SWITCHING_PROTOCOLS:
                _check(response.status_code, _read_limited(response))
                raise StatusError(response.status_code)
            yield response.extensions["network_stream"]

    @contextmanager
    def _connection(self) -> Iterator[tuple[httpx.Client, Callable[[httpx.Response], bool]]]:
        """A client, and a test of whether an answer is from this machine.

        A failure of the connection leaves the block as an `Error`.
        """
        via = None

        def is_local(response: httpx.Response) -> bool:
            return url.scheme == "unix" or (via is None and _is_from_this_machine(response))

        try:
            url = urlsplit(self._address)
            via = self._proxy(url)
            with self._client(url, via) as client:
                yield client, is_local
        except (httpx.InvalidURL, httpx.LocalProtocolError, ValueError):
            raise Error(_MALFORMED) from None  # their own text may quote a secret
        except (httpx.TransportError, OSError) as error:
            kind, problem = self._explain(error)
            route = f", through the proxy {via.url.netloc.decode()}" if via else ""
            raise kind(problem + route) from None

    def _client(self, url: SplitResult, via: httpx.Proxy | None) -> httpx.Client:
        if url.scheme == "unix":
            origin, socket_path = httpx.URL("http://localhost"), url.path
        elif url.scheme in ("http", "https") and url.hostname:
            origin = httpx.URL(scheme=url.scheme, host=url.hostname, port=url.port)
            socket_path = None
        else:
            raise Error("the address does not start with http://, https:// or unix://")
        # Given no context, httpx would load its own authorities even for plain HTTP.
        context = self._tls() if url.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        return httpx.Client(
            transport=httpx.HTTPTransport(verify=context, uds=socket_path, proxy=via),
            base_url=origin,
            headers=self._headers(),
            auth=self._login(url),
            timeout=self._seconds,
            follow_redirects=False,
            trust_env=False,
        )

    def _tls(self) -> ssl.SSLContext:
        return tls.client_context(self._variables, any_name=self._any_name)

    def _proxy(self, url: SplitResult) -> httpx.Proxy | None:
        is_tcp = url.scheme in ("http", "https")
        if not (is_tcp and url.hostname and self._variables.get("NOMAD_ADDR")):
            return None
        if not (chosen := proxy.choose(url.scheme, url.hostname, url.port, self._variables)):
            return None
        variable = f"{url.scheme.upper()}_PROXY"
        try:
            proxy_url = httpx.URL(chosen)
        except (httpx.InvalidURL, ValueError):
            proxy_url = httpx.URL()
        if proxy_url.scheme not in ("http", "https") or not proxy_url.host:
            raise Error(f"{variable} is not an http:// or https:// address")
        return httpx.Proxy(
            proxy_url, ssl_context=self._tls() if proxy_url.scheme == "https" else None
        )

    def _headers(self) -> dict[str, str]:
        headers = {"Accept-Encoding": "identity"}  # so that the size limit is one on memory too
        if token := self._variables.get("NOMAD_TOKEN", "").strip():
            if not (token.isascii() and token.isprintable()):
                raise Error(_MALFORMED)  # httpx would refuse it too, but quote it in the debug log
            headers["X-Nomad-Token"] = token
        return headers

    def _login(self, url: SplitResult) -> httpx.BasicAuth | None:
        """A login in the address takes precedence over NOMAD_HTTP_AUTH."""
        login = unquote(url.netloc.rpartition("@")[0]) or self._variables.get("NOMAD_HTTP_AUTH", "")
        user, _, password = login.partition(":")
        return httpx.BasicAuth(user, password) if login else None

    def _explain(self, error: httpx.TransportError | OSError) -> tuple[type[Error], str]:
        """Which of our errors to raise for a failed connection, and its message."""
        if isinstance(error, httpx.TimeoutException | TimeoutError):
            return Error, f"no answer in {self._seconds:g} s"
        if isinstance(error, httpx.ProxyError):
            return Error, "no tunnel could be opened"
        if isinstance(error, httpx.RemoteProtocolError):
            return ClosedError, "the connection was closed, or the answer is not HTTP"
        cause = _os_error(error)
        if cause is None or isinstance(cause, _CLOSED):
            return ClosedError, "the connection was closed"
        if isinstance(cause, ssl.SSLError):
            reason = getattr(cause, "verify_message", None) or cause.reason or "no reason given"
            return TlsError, f"TLS failed: {reason.lower().replace('_', ' ')}"
        if isinstance(cause, PermissionError):
            return DeniedError, "permission denied"
        kind = NotFoundError if isinstance(cause, FileNotFoundError) else Error
        return kind, (cause.strerror or "the connection failed").lower()


def _os_error(error: BaseException | None) -> OSError | None:
    """The socket's own error, which httpx wraps twice."""
    while error is not None and not isinstance(error, OSError):
        error = error.__cause__ or error.__context__
    return error


def _is_from_this_machine(response: httpx.Response) -> bool:
    connection = response.extensions["network_stream"]
    try:
        peer, own = (connection.get_extra_info(end)[0] for end in ("server_addr", "client_addr"))
    except OSError:  # the server has answered and reset the connection, as Nomad does with a 429
        return False
    return peer == own or ip_address(peer).is_loopback


def _read_limited(response: httpx.Response) -> bytes:
    """Stops reading once the body has reached the limit, which `_check` then reports."""
    chunks, size = [], 0
    for chunk in response.iter_raw():
        chunks.append(chunk)
        if (size := size + len(chunk)) >= _MAX_BODY_BYTES:
            break
    return b"".join(chunks)


def _check(status: int, body: bytes) -> None:
    # Older agents answer an unknown token with status 500.
    if status in (401, 403) or (status == 500 and b"ACL token" in body):
        raise DeniedError("permission denied")
    if status == 400 and b"HTTPS" in body:
        raise TlsError("it speaks HTTPS")
    if status != 200:
        raise StatusError(status, body)
    if len(body) >= _MAX_BODY_BYTES:
        raise Error(f"the answer is over {_MAX_BODY_BYTES // 2**20} MiB")
