"""HTTP servers and proxies on loopback, and certificates for them."""

import select
import socket
import socketserver
import ssl
import subprocess
import tempfile
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest

from tests.support.prerequisites import need_command


class Handler(BaseHTTPRequestHandler):
    """Records each request, and answers with the server's `answer(path)`.

    That is a status, headers and a body, or else raw bytes, whole or in pieces. As a proxy, it
    joins every tunnel to the server `upstream`, so the host name in a test's address is never
    resolved.
    """

    def respond(self):
        self.server.requests.append((self.command, self.path, self.headers))
        if self.command == "CONNECT" and self.server.upstream:
            return self.tunnel()
        if isinstance(answer := self.server.answer(self.path), bytes):
            return self.wfile.write(answer)
        if not isinstance(answer, tuple):
            return self.wfile.writelines(answer)
        status, headers, body = answer
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        return self.wfile.write(body)

    do_GET = do_POST = do_DELETE = do_CONNECT = respond  # noqa: N815

    def tunnel(self):
        with socket.create_connection(self.server.upstream.server_address) as upstream:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other_end = {self.connection: upstream, upstream: self.connection}
            while data := (source := select.select(other_end, [], [])[0][0]).recv(2**16):
                other_end[source].sendall(data)

    def log_message(self, *_):
        pass


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, answer, context, socket_path, upstream):
        self.answer = answer if callable(answer) else lambda _: answer
        self.context, self.upstream, self.requests = context, upstream, []
        self.address_family = socket.AF_UNIX if socket_path else socket.AF_INET
        super().__init__(str(socket_path) if socket_path else ("127.0.0.1", 0), Handler)
        scheme = "https" if context else "http"
        self.url = (
            f"unix://{socket_path}"
            if socket_path
            else f"{scheme}://127.0.0.1:{self.server_address[1]}"
        )

    def finish_request(self, request, client_address):
        with suppress(OSError):  # clients hang up, and fail their handshakes, on purpose
            if self.context:
                request = self.context.wrap_socket(request, server_side=True)
            with request:
                super().finish_request(request, client_address)


@pytest.fixture
def serve(cleanup):
    def start(answer=(200, {}, b'"hello"'), *, context=None, socket_path=None, upstream=None):
        server = cleanup.enter_context(Server(answer, context, socket_path, upstream))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        cleanup.callback(server.shutdown)
        return server

    return start


@pytest.fixture(scope="session")
def keys(tmp_path_factory):
    """A directory with NAME.pem and NAME.key for a server and a client, each its own authority."""
    directory = tmp_path_factory.mktemp("keys")
    for name in ("server", "cli"):
        arguments = (
            "req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 "
            f"-subj /CN={name} -addext subjectAltName=DNS:{name}.global.nomad "
            f"-out {name}.pem -keyout {name}.key"
        )
        command = [need_command("openssl"), *arguments.split()]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)
    return directory


@pytest.fixture
def server_context(keys):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(keys / "server.pem", keys / "server.key")
    return context


@pytest.fixture
def short_directory():
    """The path of `tmp_path` can be too long for a Unix socket."""
    with tempfile.TemporaryDirectory(prefix="ng-") as directory:
        yield Path(directory)
