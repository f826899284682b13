"""Serves /metrics. Scrapes run in threads of their own, and read only the latest snapshot."""

import asyncio
import logging
import socket
import socketserver
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from nomad_gpu.node.feed import Feed
from nomad_gpu.node.log_once import LogOnce
from nomad_gpu.node.services import metrics
from nomad_gpu.node.status import status_of

_RETRY_SECONDS = 5.0
_MOST_CLIENTS = 16

log = logging.getLogger(__name__)


class _NodeCollector(Collector):
    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._loop = asyncio.get_running_loop()

    def collect(self) -> Iterable[Metric]:
        return asyncio.run_coroutine_threadsafe(self._families(), self._loop).result()

    async def _families(self) -> Iterable[Metric]:
        """Only the snapshot is read on the loop. The scrape's thread runs the generator."""
        snapshot = self._feed.snapshot
        status = status_of(snapshot, self._feed.measurements, self._feed.now())
        return metrics.families(status, snapshot.pool.holds or ())


class _Server(socketserver.ThreadingTCPServer):
    """Serves a limited number of clients. A new one makes it drop the oldest connection."""

    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, host: str, port: int, registry: CollectorRegistry) -> None:
        addresses = socket.getaddrinfo(
            host or None, port, 0, socket.SOCK_STREAM, 0, socket.AI_PASSIVE
        )
        self.address_family, *_, address = addresses[0]
        self._clients = deque[socket.socket]()
        handler = type("Handler", (MetricsHandler,), {"registry": registry, "timeout": 10})
        super().__init__(address, handler)  # type: ignore[arg-type]
        self.socket.setblocking(False)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        self._clients = deque(client for client in self._clients if client.fileno() >= 0)
        if len(self._clients) >= _MOST_CLIENTS:
            with suppress(OSError):
                self._clients.popleft().shutdown(socket.SHUT_RDWR)
        self._clients.append(request)
        return True

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.debug("a scrape failed", exc_info=True)


async def serve(feed: Feed, host: str, port: int) -> None:
    registry = CollectorRegistry()
    registry.register(_NodeCollector(feed))
    loop = asyncio.get_running_loop()
    with await _listen(host, port, registry) as server:
        log.info("serving metrics", extra={"address": f"{host}:{port}"})
        loop.add_reader(server, server.handle_request)
        try:
            await loop.create_future()
        finally:
            loop.remove_reader(server)


async def _listen(host: str, port: int, registry: CollectorRegistry) -> _Server:
    once = LogOnce(log)
    while True:
        try:
            return await asyncio.to_thread(_Server, host, port, registry)  # a name lookup can block
        except (OSError, UnicodeError) as error:
            once.log(
                logging.ERROR,
                "cannot serve metrics, and will keep trying; free the port or change "
                "metrics_address",
                address=f"{host}:{port}",
                error=str(error),
            )
        await asyncio.sleep(_RETRY_SECONDS)
