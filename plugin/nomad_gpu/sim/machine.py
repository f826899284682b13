"""A simulated machine: a directory that the library reads and any process may change."""

import fcntl
import mmap
import os
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from os.path import getmtime
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec.inspect import type_info

from nomad_gpu.errors import Error
from nomad_gpu.sim import answers, driver_files, library, profile, spellings, table
from nomad_gpu.sim.spec import MAX_GPUS, Fault, Gpu, Spec

# The events that the driver sends along with an Xid. They name no instance.
_EVENT_WITH_XID = {
    **dict.fromkeys((48, 94, 95), answers.EVENT_DOUBLE_BIT_ECC),
    **dict.fromkeys((79, 119, 175), answers.EVENT_UNAVAILABLE),
}


class Machine:
    """A simulated machine, whose files are in the directory `folder`.

    Methods name GPUs by position, and NVML calls by their C names, such as `nvmlDeviceGetCount_v2`.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.library = self.folder / "lib" / library.SONAME
        self.on_change: list[Callable[[], None]] = []

    @classmethod
    def create(cls, folder: Path, spec: Spec, driver_file: Path | None = None) -> Self:
        """Lay the machine out. `driver_file` is held open from init to shutdown."""
        built = library.find_or_build()
        machine = cls(folder)
        if folder.exists() and any(folder.iterdir()):
            raise Error(f"{folder} is not empty", "give the simulator a new directory")
        for name in ("lib", "limits", driver_files.PROC, driver_files.SYSFS):
            (folder / name).mkdir(parents=True)
        shutil.copyfile(built, folder / "library")
        (folder / "events").touch()
        (folder / "kmsg").touch()
        (folder / "counters").write_bytes(bytes(8 * table.COUNTERS))
        (folder / "counters").chmod(0o666)  # programs of any user count their calls
        if driver_file:
            (folder / "driver").symlink_to(driver_file.absolute())
        else:
            (folder / "driver").touch()
        machine._publish(spec)
        return machine

    @property
    def spec(self) -> Spec:
        return msgspec.json.decode((self.folder / "spec.json").read_bytes(), type=Spec)

    @property
    def uuids(self) -> list[str]:
        return [gpu.uuid for gpu in self.spec.gpus]

    def environment(self) -> dict[str, str]:
        """The variables that make a program load this machine's NVML."""
        directories = [str(self.library.parent), os.environ.get("LD_LIBRARY_PATH")]
        return {"LD_LIBRARY_PATH": ":".join(filter(None, directories))}

    @contextmanager
    def edit(self) -> Iterator[Spec]:
        """Gives the description to change. Running programs see the change from their next call."""
        with (self.folder / "library").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            spec = self.spec
            yield spec
            self._publish(spec)

    def set(self, gpu: int, **values: Any) -> None:
        """Change keys of a GPU, with values as in a profile."""
        with self.edit() as spec:
            changed = msgspec.to_builtins(spec.gpus[gpu]) | _as_in_profile(values)
            spec.gpus[gpu] = msgspec.convert(changed, Gpu)

    def add(self, **values: Any) -> None:
        """Plug in a GPU."""
        with self.edit() as spec:
            spec.gpus.append(msgspec.convert(_as_in_profile(values), Gpu))

    def fault(self, call: str | None = None, *, gpu: int | None = None, **how: Any) -> None:
        """Make calls misbehave: see `Fault`. Where faults overlap, the latest counts."""
        with self.edit() as spec:
            spec.faults.append(Fault(call=call, gpu=gpu, **how))

    def lose(self, gpu: int) -> None:
        self.fault(gpu=gpu, error=answers.GPU_IS_LOST)

    def heal(self, gpu: int | None = None) -> None:
        """Remove one GPU's faults, or all. Calls that hang return."""
        with self.edit() as spec:
            spec.faults = [fault for fault in spec.faults if gpu not in (None, fault.gpu)]

    def xid(
        self, gpu: int, number: int, *, count: int = 1, text: str = "simulated", **instances: int
    ) -> None:
        """Raise an Xid as the driver does: as NVML's events, and as `text` in the kernel's log."""
        described = self._gpu(gpu)
        if address := described.pci_address:
            first_of_gpu = driver_files.uuid_text(address, described.uuid)
            if first_of_gpu not in (self.folder / "kmsg").read_text():
                self.log(first_of_gpu)
            self.log(driver_files.xid_text(address, number, text=text, **instances), count=count)
        if number in _EVENT_WITH_XID:
            self.event(gpu, _EVENT_WITH_XID[number])
        self.event(gpu, answers.EVENT_XID, number, count=count, **instances)

    def log(self, text: str, *, priority: int = 4, count: int = 1) -> None:
        """Add a record to the kernel's log. A priority of 8 or more marks it as a program's."""
        escaped = "".join(
            chr(b) if 32 <= b < 127 and b != 92 else f"\\x{b:02x}" for b in text.encode()
        )
        with (self.folder / "kmsg").open("a") as log:
            # Sequence numbers only have to rise.
            first, stamp = log.tell(), time.monotonic_ns() // 1000
            log.write(
                "".join(f"{priority},{first + n},{stamp},c;{escaped}\n" for n in range(count))
            )

    def clear_log(self) -> None:
        """Empty the kernel's log, as a reboot does."""
        (self.folder / "kmsg").write_bytes(b"")

    def event(
        self,
        gpu: int,
        kind: int,
        data: int = 0,
        *,
        count: int = 1,
        gpu_instance: int = answers.NO_INSTANCE,
        compute_instance: int = answers.NO_INSTANCE,
        set_of: int | None = None,
    ) -> None:
        """Send an event. With `set_of` it goes to that GPU's event set, and still names its own."""
        handle = answers.handle(self._gpu(gpu))
        recipient = handle if set_of is None else answers.handle(self._gpu(set_of))
        record = table.EVENT.pack(handle, kind, data, gpu_instance, compute_instance, recipient)
        with (self.folder / "events").open("ab") as events:
            events.write(record * count)

    def calls(self, gpu: int | None = None) -> Counter[str]:
        """How often each function was called: on one GPU and its MIG devices, or in all."""
        scope = [*range(MAX_GPUS), None] if gpu is None else [gpu]
        with self._counters() as counts:
            totals = {c: sum(counts[table.counter(c, g)] for g in scope) for c in answers.CALLS}
        return +Counter(totals)

    def limits(self, gpu: int) -> dict[str, tuple[int, int]]:
        """The last soft and hard limit that was set on each cgroup, in bytes, by the cgroup's path.

        Cgroups that have gone are included, since under dmem their ancestors keep the soft limit.
        """
        files = (self.folder / "limits").glob(f"{answers.handle(self._gpu(gpu))}-*")
        records = (file.read_text().split(maxsplit=2) for file in sorted(files, key=getmtime))
        return {path: (int(soft), int(hard)) for soft, hard, path in filter(None, records)}

    def drop_limits(self) -> None:
        """Forget every limit, as the driver does for a GPU that nobody has open."""
        for file in (self.folder / "limits").iterdir():
            file.unlink()

    def loads(self) -> int:
        """How many processes have loaded the library."""
        with self._counters() as counts:
            return counts[table.LOADS]

    def holders(self) -> list[int]:
        """The processes that have the driver open, and so would block `rmmod`."""
        driver = (self.folder / "driver").resolve()
        return [int(p.name) for p in Path("/proc").glob("[0-9]*") if _has_open(p, driver)]

    def _gpu(self, position: int) -> Gpu:
        gpus = self.spec.gpus
        if position not in range(len(gpus)):
            raise Error(f"there is no GPU {position}")
        return gpus[position]

    @contextmanager
    def _counters(self) -> Iterator[memoryview]:
        with (
            (self.folder / "counters").open("r+b") as file,
            mmap.mmap(file.fileno(), 0) as shared,
            memoryview(shared).cast("Q") as counts,
        ):
            yield counts

    def _publish(self, spec: Spec) -> None:
        profile.complete(spec)
        self._write("table", table.encode(spec))
        with self._counters() as counts:
            counts[table.GENERATION] += 1
        self._write_driver_files(spec)
        self._install_library(spec.library_version)
        self._write("spec.json", msgspec.json.encode(spec))
        for callback in self.on_change:
            callback()

    def _install_library(self, version: str | None) -> None:
        if version is None:
            self.library.unlink(missing_ok=True)
            return
        name = f"libnvidia-ml.so.{version}"
        if not self.library.with_name(name).exists():
            built = (self.folder / "library").read_bytes()
            self._write(f"lib/{name}", library.for_version(built, version))
        link = self.folder / "new"
        link.symlink_to(name)
        link.replace(self.library)
        if not (cuda := self.library.with_name("libcuda.so.1")).is_symlink():
            cuda.symlink_to(library.SONAME)

    def _write_driver_files(self, spec: Spec) -> None:
        files = driver_files.text_files(spec)
        for name, text in files.items():
            self._write(name, text.encode())
        for top in (driver_files.PROC, driver_files.SYSFS):
            for path in sorted((self.folder / top).rglob("*"), reverse=True):
                if path.is_dir():
                    with suppress(OSError):  # only if empty
                        path.rmdir()
                elif str(path.relative_to(self.folder)) not in files:
                    path.unlink()

    def _write(self, name: str, content: bytes) -> None:
        target, new = self.folder / name, self.folder / "new"
        target.parent.mkdir(parents=True, exist_ok=True)
        new.write_bytes(content)
        new.replace(target)


def _as_in_profile(values: dict[str, Any]) -> Any:
    return spellings.normalize(msgspec.to_builtins(values), type_info(Gpu))


def _has_open(process: Path, file: Path) -> bool:
    with suppress(OSError):
        for descriptor in (process / "fd").iterdir():
            with suppress(OSError):
                if descriptor.readlink() == file:
                    return True
    return False
