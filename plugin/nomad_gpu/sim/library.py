"""Compiles the simulated NVML, once."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from nomad_gpu.errors import Error
from nomad_gpu.sim.cache import cache_dir

SONAME = "libnvidia-ml.so.1"
PREBUILT_VARIABLE = "NOMAD_GPU_SIM_LIBRARY"
SOURCE = Path(__file__).with_name("nvml.c")
# The functions that came with R615. An older driver's library does not export them.
LIMIT_CALLS = ("nvmlDeviceSetMemoryLimits_v1", "nvmlDeviceGetMemoryLimits_v1")


def source_text() -> str:
    """nvml.c, and the file that it includes."""
    return SOURCE.read_text() + SOURCE.with_name("memory_limits.c").read_text()


def has_limits(version: str | None) -> bool:
    return bool(version and int(version.partition(".")[0]) >= 615)


def for_version(built: bytes, version: str) -> bytes:
    """The library as this driver has it. A function is taken out by spoiling its name."""
    for name in () if has_limits(version) else LIMIT_CALLS:
        built = built.replace(name.encode(), b"_" * len(name))
    return built


def find_or_build() -> Path:
    """The library that the environment names, or the packaged one, or else one compiled here."""
    if named := os.environ.get(PREBUILT_VARIABLE):
        if not Path(named).is_file():
            raise Error(f"{PREBUILT_VARIABLE} names {named!r}, which is not a file", "unset it")
        return Path(named)
    packaged = SOURCE.with_name(SONAME)
    if packaged.is_file():
        return packaged
    digest = hashlib.sha256(source_text().encode()).hexdigest()[:16]
    cached = cache_dir() / f"nvml-{platform.machine()}-{digest}" / SONAME
    if not cached.is_file():
        build(cached)
    return cached


def build(target: Path) -> None:
    compiler = _compiler()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        built = Path(scratch, SONAME)
        flags = ["-O2", "-shared", "-fPIC", "-pthread", f"-Wl,-soname,{SONAME}"]
        command = [*compiler, *flags, "-o", str(built), str(SOURCE), "-ldl"]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            raise Error(f"{shlex.join(command)} failed:\n{result.stderr}")
        built.replace(target)


def _compiler() -> list[str]:
    for candidate in (os.environ.get("CC", ""), "cc", "gcc", "clang"):
        words = shlex.split(candidate)
        if words and shutil.which(words[0]):
            return words
    raise Error(
        "the simulator needs a C compiler on first use, and none was found",
        f"install gcc or clang, or set {PREBUILT_VARIABLE} to a prebuilt library",
    )


if __name__ == "__main__":  # for packagers: python -m nomad_gpu.sim.library TARGET
    build(Path(sys.argv[1]))
