"""A command on a terminal inside a task, as `nomad alloc exec` runs one: JSON over a WebSocket."""

import base64
import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from threading import Lock

import httpcore
import msgspec
from msgspec import Struct, field
from wsproto import events
from wsproto.connection import CLIENT, Connection
from wsproto.utilities import LocalProtocolError

from nomad_gpu.errors import Error
from nomad_gpu.text import printable


class _Data(Struct):
    data: bytes = b""


class _Result(Struct):
    exit_code: int = 0


class _Output(Struct):
    stdout: _Data = field(default_factory=_Data)  # a terminal has no stderr of its own
    exited: bool = False
    result: _Result = field(default_factory=_Result)


def handshake() -> dict[str, str]:
    """The headers that ask for a WebSocket."""
    return {
        "Connection": "Upgrade",
        "Upgrade": "websocket",
        "Sec-WebSocket-Version": "13",
        "Sec-WebSocket-Key": base64.b64encode(secrets.token_bytes(16)).decode(),
    }


class Session:
    """One thread may send while another is in `wait`, which alone reports a lost connection."""

    def __init__(self, connection: httpcore.NetworkStream) -> None:
        self._connection = connection
        self._frames = Connection(CLIENT)
        self._sending = Lock()

    def send_keys(self, data: bytes) -> None:
        self._send_json({"stdin": {"data": data}})

    def resize(self, columns: int, lines: int) -> None:
        self._send_json({"tty_size": {"width": columns, "height": lines}})

    def keep_alive(self) -> None:
        self._send_json({})

    def wait(self, show: Callable[[bytes], None]) -> int:
        """Passes the command's output to `show` until it ends, and returns its exit status."""
        try:
            for message in self._messages():
                output = msgspec.json.decode(message, type=_Output)
                show(output.stdout.data)
                if output.exited:
                    return output.result.exit_code
        except msgspec.DecodeError:
            raise Error("the answer is not Nomad's") from None
        except httpcore.NetworkError:
            pass
        raise Error("the connection was closed")

    def _messages(self) -> Iterator[str]:
        message = ""
        while data := self._connection.read(2**16):
            self._frames.receive_data(data)
            for event in self._frames.events():
                if isinstance(event, events.TextMessage):
                    message += event.data
                    if event.message_finished:
                        yield message
                        message = ""
                elif isinstance(event, events.Ping):
                    self._send(event.response())
                elif isinstance(event, events.CloseConnection):
                    raise Error(printable(event.reason or "the connection was closed"))

    def _send_json(self, message: object) -> None:
        self._send(events.TextMessage(msgspec.json.encode(message).decode()))

    def _send(self, event: events.Event) -> None:
        with self._sending, suppress(httpcore.NetworkError, LocalProtocolError):
            self._connection.write(self._frames.send(event))
