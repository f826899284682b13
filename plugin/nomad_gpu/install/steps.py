"""The changes that installing is made of. Each can be described without being made."""

import os
import shutil
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from nomad_gpu.agent.users import User


@dataclass(frozen=True)
class MakeFolder:
    path: Path
    owner: User | None = None

    def __str__(self) -> str:
        return f"make the folder {self.path}"

    def take(self) -> None:
        self.path.mkdir(exist_ok=True)  # two files may need it
        self.path.chmod(0o755)  # whatever the umask, the agent must get in
        if self.owner and os.geteuid() == 0:
            os.chown(self.path, self.owner.uid, self.owner.gid, follow_symlinks=False)


@dataclass(frozen=True)
class Link:
    path: Path
    target: Path

    def __str__(self) -> str:
        return f"link {self.path} to {self.target}"

    def take(self) -> None:
        new = self.path.with_name(f".{self.path.name}.new")
        new.unlink(missing_ok=True)
        new.symlink_to(self.target)
        new.replace(self.path)


@dataclass(frozen=True)
class Write:
    path: Path
    text: str

    def __str__(self) -> str:
        return f"write {self.path}"

    def take(self) -> None:
        file = self.path.open("x")
        try:
            with file:
                os.fchmod(file.fileno(), 0o644)
                file.write(self.text)
        except OSError:
            self.path.unlink()  # half a block would stop the agent
            raise


@dataclass(frozen=True)
class Replace:
    """All or nothing. A file keeps its owner, mode and access list, which may guard secrets."""

    path: Path
    text: str
    mode: int | None = None
    like: Path | None = None  # the file to take those from, if not this one

    def __str__(self) -> str:
        return f"keep a backup as {self.path}" if self.like else f"write {self.path}"

    def take(self) -> None:
        path, model = self.path.resolve(), self.like or self.path  # a link stays
        status = model.stat() if model.exists() else None
        new = path.with_name(f".{path.name}.new")
        new.unlink(missing_ok=True)
        with os.fdopen(os.open(new, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(self.text.encode())
            if status:
                os.fchown(file.fileno(), status.st_uid, status.st_gid)
                shutil.copystat(model, new)
            if self.mode or not status:
                os.fchmod(file.fileno(), self.mode or 0o644)
            file.flush()
            os.utime(new)
            os.fsync(file.fileno())
        new.replace(path)


@dataclass(frozen=True)
class Move:
    path: Path
    destination: Path

    def __str__(self) -> str:
        return f"move {self.path} to {self.destination}"

    def take(self) -> None:
        """What is already at the destination stays beside it, numbered as by `mv --backup`."""
        if os.path.lexists(self.destination):
            names = (Path(f"{self.destination}.~{number}~") for number in count(1))
            self.destination.rename(next(name for name in names if not os.path.lexists(name)))
        shutil.move(self.path, self.destination)


@dataclass(frozen=True)
class Remove:
    path: Path

    def __str__(self) -> str:
        return f"remove {self.path}"

    def take(self) -> None:
        is_folder = self.path.is_dir() and not self.path.is_symlink()
        (self.path.rmdir if is_folder else self.path.unlink)()


Step = MakeFolder | Link | Write | Replace | Move | Remove
