"""What the user asks for, and the choices that make a job of it."""

from collections.abc import Mapping

import re2
from msgspec import Struct

from nomad_gpu.api.jobs import Constraint, DeviceRequest
from nomad_gpu.pool.groups import VENDOR
from nomad_gpu.pool.listings import GPU_TYPE, MEMORY_TYPE

# The job's tasks.
MAIN = "main"
TIME_LIMIT = "time-limit"  # it sleeps beside the main task, and takes that with it when it ends
KEEP_LOGS = "keep-logs"  # it sleeps afterwards: a node that is short of disk deletes ended jobs

KEEP_LOGS_SECONDS = 10
SILENCE_SECONDS = 300  # for how long the node may be out of the servers' reach


class Request(Struct, frozen=True, kw_only=True):
    job_id: str
    command: tuple[str, ...]
    namespace: str = "default"
    node_pool: str = ""
    gpus: int = 1
    gib: int = 0  # of one GPU, in place of whole ones
    model: str = ""
    ram_mib: int = 0  # 0 leaves it to `fit`
    cpus: int = 0
    image: str = ""
    env: Mapping[str, str] = {}
    directory: str = ""
    user: str = ""
    seconds: int = 0  # the time limit, if any
    pty: bool = False
    detach: bool = False

    @property
    def drivers(self) -> tuple[str, ...]:
        """Those that could run it, the best first."""
        return ("docker", "podman") if self.image else ("raw_exec",)

    @property
    def device(self) -> DeviceRequest:
        # ${device.model} is the group's name, which may have more in it than the model.
        of_model = Constraint("${device.attr.model}", f"(?i){re2.escape(self.model)}", "regexp")
        name = f"{VENDOR}/{MEMORY_TYPE if self.gib else GPU_TYPE}"
        return DeviceRequest(name, self.gib or self.gpus, [of_model] if self.model else [])

    @property
    def gpus_in_words(self) -> str:
        amount = f"{self.gib} GiB of one GPU" if self.gib else f"{self.gpus} whole GPU"
        plural = "s" if self.gpus > 1 else ""
        return amount + plural + (f' of model "{self.model}"' if self.model else "")


class Choices(Struct, frozen=True, kw_only=True):
    """What depends on the cluster."""

    driver: str
    ram_mib: int
    mhz: int  # unless the request has `cpus`
    disk_mib: int
    datacenters: tuple[str, ...] = ("*",)
    has_disconnect_block: bool = True  # from Nomad 1.8
