"""Loads and saves the files in `state_dir`. No problem with them stops the plugin."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from nomad_gpu import files
from nomad_gpu.gpu import inventory
from nomad_gpu.health.cordons import CordonRecord
from nomad_gpu.health.history import History
from nomad_gpu.node import migrations
from nomad_gpu.node.log_once import LogOnce
from nomad_gpu.node.stored import Release, StoredState
from nomad_gpu.pool.stored import StoredLedger, StoredShares, StoredSlots

DISK_SECONDS = 10.0  # how long a task waits for a write

_IDLE_CHECK_SECONDS = 30.0
_CHECK_SECONDS = 5.0  # between checks that no file has been deleted or changed

_T = TypeVar("_T")

log = logging.getLogger(__name__)


class StoredFile(NamedTuple, Generic[_T]):
    name: str
    type: type[_T]
    default: _T  # when there is no such file
    after_reboot: Callable[[_T], _T] | None = None  # what a reboot leaves; None for nothing
    migrate: Callable[[Any], None] | None = None


def _all_of_it(value: _T) -> _T:
    return value


RELEASE = StoredFile("release.json", Release, Release())
INVENTORY = StoredFile(
    "inventory.json", inventory.Inventory, inventory.Inventory(), inventory.after_reboot
)
FAULTS = StoredFile("faults.json", dict[str, History], {}, None, migrations.add_fault_records)
KERNEL_LOG = StoredFile("kernel-log.json", int, -1)
LEDGER = StoredFile("ledger.json", StoredLedger, StoredLedger(), _all_of_it, migrations.add_kinds)
RESERVED = StoredFile("reserved.json", dict[str, str], {}, _all_of_it)  # only 0.1.0 filled it
SLOTS = StoredFile("slots.json", StoredSlots, StoredSlots(), _all_of_it)
SHARES = StoredFile("shares.json", StoredShares, StoredShares(), _all_of_it)
CORDONS = StoredFile("cordons.json", dict[str, CordonRecord], {}, _all_of_it)


class _Envelope(msgspec.Struct):
    format: int
    boot_id: str
    data: msgspec.Raw


def read(directory: Path, file: StoredFile[_T]) -> _T:
    """The file's value, as far as it still holds in this boot. Raises OSError or ValueError."""
    try:
        content = files.read(directory / file.name, files.RECORDS_BYTES)
        envelope = msgspec.json.decode(content, type=_Envelope)
        if envelope.format != files.FORMAT:
            raise ValueError(
                f"it has format {envelope.format}, and this release reads {files.FORMAT}"
            )
        keep = _all_of_it if envelope.boot_id == _boot_id() else file.after_reboot
        if not keep:
            return file.default
        data = msgspec.json.decode(envelope.data)
        if file.migrate:
            file.migrate(data)
        return keep(msgspec.convert(data, file.type))
    except (FileNotFoundError, NotADirectoryError):
        return file.default
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from None
    except RecursionError:
        raise ValueError("it nests too deeply") from None


def released(directory: Path) -> bool:
    """Whether a release is in force there, for commands that would open the driver themselves."""
    with suppress(OSError, ValueError):
        release = read(directory, RELEASE)
        return release.active and (release.until is None or release.until > time.time())
    return False


def may_be_reserved(directory: Path, gpu_uuid: str) -> bool:
    """Whether the stored ledger leaves it possible that a task has this GPU, or a part of it."""
    try:
        reserved = read(directory, LEDGER).reserved
    except (OSError, ValueError):
        return True
    return any(listing.gpu_uuid in (None, gpu_uuid) for listing in reserved)


class Store:
    """`save` returns at once. `run` then writes, and writes again whatever fails or is deleted."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._wanted: dict[str, object] = {}  # by file name, in the order of writing
        # For each file, the value that it has and its stamp. Only the writing thread changes this.
        self._on_disk: dict[str, tuple[object, files.Stamp]] = {}
        self._changed = asyncio.Event()
        self._flushing = asyncio.Lock()
        # One thread keeps the writes in order, even when a caller stops waiting for its own.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="store")
        self._failures = LogOnce(log)

    def load_state(self) -> StoredState:
        """Files are later written in the order of loading, so that a crash between two writes
        loses nothing: faults before the kernel log's position, and the ledger before reserved.json
        is emptied."""
        release, known, faults = self.load(RELEASE), self.load(INVENTORY), self.load(FAULTS)
        ledger, reserved = self.load(LEDGER), self.load(RESERVED)
        return StoredState(
            release=release,
            inventory=known,
            faults=faults,
            ledger=migrations.with_reserved(ledger, reserved, (*known.earlier, *known.gpus)),
            slots=self.load(SLOTS),
            shares=self.load(SHARES),
            kernel_log_position=self.load(KERNEL_LOG),
            cordons=self.load(CORDONS),
        )

    def save_state(self, state: StoredState) -> None:
        self.save(RELEASE, state.release)
        self.save(INVENTORY, state.inventory)
        self.save(FAULTS, state.faults)
        self.save(LEDGER, state.ledger)
        self.save(RESERVED, RESERVED.default)
        self.save(SLOTS, state.slots)
        self.save(SHARES, state.shares)
        self.save(KERNEL_LOG, state.kernel_log_position)
        self.save(CORDONS, state.cordons)

    def load(self, file: StoredFile[_T]) -> _T:
        """A file that cannot be read is logged and kept under another name."""
        try:
            value = read(self.directory, file)
        except (OSError, ValueError) as error:
            value, path = file.default, self.directory / file.name
            details = {"path": str(path), "error": str(error)}
            with suppress(OSError):
                details["kept_as"] = str(set_aside(path))
            log.error("cannot read a file in state_dir; going on without it", extra=details)
        self._wanted[file.name] = value
        self._on_disk[file.name] = value, files.stamp(str(self.directory), file.name)
        return value

    def save(self, file: StoredFile[_T], value: _T) -> None:
        """The value must not be changed afterwards."""
        if value != self._wanted.get(file.name):
            self._wanted[file.name] = value
            self._changed.set()

    async def run(self, is_idle: Callable[[], bool]) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), check_seconds(is_idle=is_idle()))
            self._changed.clear()
            if not await self.flush():
                await asyncio.sleep(_CHECK_SECONDS)

    async def flush(self) -> bool:
        """Writes what has been saved, and says whether all of it is on disk."""
        async with self._flushing:
            try:
                await asyncio.wrap_future(self._thread.submit(self._write_all, dict(self._wanted)))
            except OSError as error:
                self._failures.log(
                    logging.ERROR,
                    "cannot write to state_dir; GPUs are served, but a restart will forget "
                    "faults, reservations and lost GPUs. Make it writable, or free space there",
                    state_dir=str(self.directory),
                    error=str(error),
                )
                return False
            if self._failures.clear():
                log.info("state_dir can be written again")
            return True

    async def write(self, name: str, value: _T, encode: Callable[[_T], dict[str, Any]]) -> None:
        """Writes one file now, in a layout of its own, unless it has this value already.

        Raises OSError. Unlike `save`, it does not try again by itself.
        """
        await asyncio.wrap_future(self._thread.submit(self._write, name, value, encode))

    def _write_all(self, wanted: dict[str, object]) -> None:
        for name, value in wanted.items():
            self._write(name, value, _in_envelope)

    def _write(self, name: str, value: _T, encode: Callable[[_T], dict[str, Any]]) -> None:
        directory = str(self.directory)
        if name in self._on_disk:
            stored, stamp = self._on_disk[name]
            if stamp != files.stamp(directory, name):
                message = "a file in state_dir was deleted or changed; writing it again"
                log.warning(message, extra={"state_dir": directory, "files": name})
            elif stored == value:
                return
            del self._on_disk[name]  # a write that fails may still have replaced the file
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._on_disk[name] = value, files.write_json(directory, name, encode(value))


def check_seconds(*, is_idle: bool) -> float:
    """The time between checks that the files are still there. A reservation checks them too."""
    return _IDLE_CHECK_SECONDS if is_idle else _CHECK_SECONDS


def set_aside(path: Path) -> Path:
    """Keeps a file that cannot be read under another name, which it gives. Raises OSError."""
    return path.replace(path.with_suffix(".unreadable"))


def _in_envelope(value: object) -> dict[str, Any]:
    return {"boot_id": _boot_id(), "data": msgspec.to_builtins(value)}


def _boot_id() -> str:
    """Where /proc hides it, all boots count as one, so that nothing is forgotten."""
    with suppress(OSError):
        return files.boot_id()
    return ""
