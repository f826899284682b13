"""Reads machine profiles: the built-in ones, and users' own TOML files."""

import hashlib
import tomllib
import uuid
from collections import Counter
from decimal import Decimal
from pathlib import Path
from typing import Any

import msgspec
from msgspec.inspect import type_info

from nomad_gpu import files
from nomad_gpu.errors import Error
from nomad_gpu.sim import spellings
from nomad_gpu.sim.answers import CALLS
from nomad_gpu.sim.spec import Gpu, Spec

BUILT_IN = Path(__file__).with_name("profiles")
_SEE_DOCS = "nomad_gpu/sim/spec.py lists the keys"


def names() -> list[str]:
    return sorted(path.stem for path in BUILT_IN.glob("*.toml"))


def load(profile: str) -> Spec:
    """The machine that a built-in name or a file describes."""
    path = BUILT_IN / f"{profile}.toml" if profile in names() else Path(profile)
    if not path.is_file():
        raise Error(f"no profile {profile!r}", f"give a TOML file or one of: {', '.join(names())}")
    try:
        # Text that was pasted from a web page may have no-break spaces.
        text = files.read(path).decode("utf-8-sig").replace("\N{NO-BREAK SPACE}", " ")
        spec = _convert(tomllib.loads(text, parse_float=Decimal))
        complete(spec)
    except UnicodeDecodeError:
        raise Error(f"profile {path} is not UTF-8 text", "save it as UTF-8") from None
    except RecursionError:
        raise Error(f"profile {path} nests too deeply", _SEE_DOCS) from None
    except tomllib.TOMLDecodeError as error:
        remedy = "write TOML, in which names, addresses and numbers with a unit need quotes"
        raise Error(f"profile {path}: {error}", remedy) from None
    except (OSError, msgspec.ValidationError, Error) as error:
        problem = str(error).replace("`$.", "`")
        raise Error(f"profile {path}: {problem}", _SEE_DOCS) from None
    return spec


def _convert(document: dict[str, Any]) -> Spec:
    defaults = spellings.normalize(document.pop("defaults", {}), type_info(Gpu), "defaults")
    document = spellings.normalize(document, type_info(Spec))
    # Checked alone first, so that a mistake is reported where it was written.
    msgspec.convert({"defaults": defaults}, _Defaults)
    msgspec.convert(document, Spec)
    document["gpus"] = [defaults | gpu for gpu in document.get("gpus", [])]
    spec = msgspec.convert(document, Spec)
    spec.library_version = spec.library_version or spec.driver_version
    return spec


class _Defaults(msgspec.Struct):
    defaults: Gpu


def complete(spec: Spec) -> None:
    """Fill in the identities that were left out, and check what types alone cannot."""
    for index, gpu in enumerate(spec.gpus):
        gpu.uuid = gpu.uuid or _made_up_uuid("GPU", f"{gpu.name} {index}")
        gpu.minor = index if gpu.minor is None else gpu.minor
        for mig_device in gpu.slices:
            # As with the real driver, the UUID depends on the instance IDs and not the profile.
            seed = f"{gpu.uuid} {mig_device.gpu_instance} {mig_device.compute_instance}"
            mig_device.uuid = mig_device.uuid or _made_up_uuid("MIG", seed)
        if gpu.slices and not gpu.mig:
            raise Error(f"`gpus[{index}].slices` needs `mig = true`")
        if any(peer == index or peer >= len(spec.gpus) for peer in gpu.nvlinks):
            raise Error(f"`gpus[{index}].nvlinks` must list the positions of other GPUs, from 0")
    for key in ("uuid", "minor", "pci_address"):
        for value, count in Counter(getattr(gpu, key) for gpu in spec.gpus).items():
            if value is not None and count > 1:
                raise Error(f"{count} GPUs have `{key}` = {value!r}, which must be unique")
    for index, fault in enumerate(spec.faults):
        if fault.call is not None and fault.call not in CALLS:
            raise Error(f"`faults[{index}].call`: {fault.call!r} is not a simulated NVML function")


def _made_up_uuid(prefix: str, seed: str) -> str:
    # A hash, because UUIDs that sort in PCI order would flatter placement.
    return f"{prefix}-{uuid.UUID(bytes=hashlib.sha256(seed.encode()).digest()[:16])}"
