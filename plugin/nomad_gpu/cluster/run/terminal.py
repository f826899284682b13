"""Joins this terminal to a command inside the task."""

import os
import select
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from threading import Event, Thread

from nomad_gpu.api.exec_session import Session
from nomad_gpu.api.runs import RunClient
from nomad_gpu.cluster.run import job_file
from nomad_gpu.cluster.run.logs import write_all
from nomad_gpu.cluster.run.request import MAIN, Request

_STDIN, _STDOUT = 0, 1
_END_OF_FILE = b"\x04\x04"  # Ctrl-D. After a line with no newline, the first only ends that line
_KEEP_ALIVE_SECONDS = 10


@contextmanager
def raw_mode() -> Iterator[None]:
    """Every key goes to the command, Ctrl-C too."""
    if not os.isatty(_STDIN):
        yield
        return
    before = termios.tcgetattr(_STDIN)
    tty.setraw(_STDIN, termios.TCSADRAIN)
    try:
        yield
    finally:
        with suppress(termios.error):  # the terminal may have gone
            termios.tcsetattr(_STDIN, termios.TCSADRAIN, before)


def attach(nomad: RunClient, request: Request, allocation_id: str) -> int:
    """Runs the request's command, and returns its exit status."""
    has_ended = Event()
    with nomad.execute(allocation_id, MAIN, job_file.on_terminal(request)) as session:
        Thread(target=_send_input, args=(session, has_ended), daemon=True).start()
        try:
            return session.wait(partial(write_all, _STDOUT))
        finally:
            has_ended.set()


def _send_input(session: Session, has_ended: Event) -> None:
    sources, sent_size, alive_at = [_STDIN], None, time.monotonic()
    while not has_ended.is_set():
        with suppress(OSError):  # only the main thread could have SIGWINCH, so this asks
            if (size := os.get_terminal_size(_STDIN)) != sent_size:
                session.resize(*(sent_size := size))
        if time.monotonic() - alive_at > _KEEP_ALIVE_SECONDS:
            session.keep_alive()
            alive_at = time.monotonic()
        if select.select(sources, [], [], 0.2)[0]:
            keys = b""
            with suppress(OSError):  # a terminal that has gone gives EIO
                keys = os.read(_STDIN, 4096)
            session.send_keys(keys or _END_OF_FILE)
            sources = sources if keys else []
