"""Has the driver hold a task's cgroup to the GPU memory that the task reserved.

An allocation past the limit then fails, and programs see the limit as the size of the GPU. Nothing
depends on it: the plugin measures each task and kills an overrun, with or without this limit.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from nomad_gpu import files
from nomad_gpu.nvml import limits
from nomad_gpu.nvml.limits import NO_LIMIT
from nomad_gpu.nvml.protocol import LimitFailure, LimitRequest

_ROOT = Path("/sys/fs/cgroup")
_CONTROLLERS = ("dmem", "misc")  # the driver chooses one of them when it is loaded


def hold(
    wanted: Sequence[LimitRequest], library: str | None, seconds: float
) -> list[LimitFailure | None]:
    """Sets each limit and reads it back. Gives, for each, why it is not in force, or None."""
    failures: dict[LimitRequest, LimitFailure | None] = {}
    for request in wanted:
        try:
            _enable_controllers(Path(request.cgroup))
        except OSError as error:
            what = f"its cgroup cannot get the driver's controller ({files.explain(error)})"
            failures[request] = LimitFailure(what)
    if ready := [request for request in wanted if request not in failures]:
        answers = limits.exchange(ready, library, seconds)
        failures |= zip(ready, map(_failure, ready, answers), strict=True)
    return [failures[request] for request in wanted]


def check(
    wanted: Sequence[LimitRequest], library: str | None, seconds: float
) -> list[LimitFailure | None]:
    """As `hold`, but only reads the limits, which any user may do."""
    readings = [request._replace(hard_bytes=None) for request in wanted]
    return list(map(_failure, wanted, limits.exchange(readings, library, seconds)))


def lift(earlier: Sequence[LimitRequest], library: str | None, seconds: float) -> None:
    """Takes away those of these limits that are in force. One of another size is not ours."""
    failures = zip(earlier, check(earlier, library, seconds), strict=True)
    if ours := [each._replace(hard_bytes=NO_LIMIT) for each, failure in failures if not failure]:
        limits.exchange(ours, library, seconds)


def clear(
    unlimited: Sequence[LimitRequest], library: str | None, seconds: float
) -> list[LimitRequest]:
    """Takes away any limit that these cgroups have inherited. Gives those worth another try.

    Under `misc`, the driver files a limit under its cgroup's address in the kernel, and keeps it
    when the cgroup is removed (memacctSetLimits, in its open kernel module). So a later cgroup that
    gets the same address has the limit of a task that has ended.
    """
    if not unlimited or _driver_uses_dmem():
        return []
    answers = dict(zip(unlimited, limits.exchange(unlimited, library, seconds), strict=True))
    if limited := [
        each for each, got in answers.items() if isinstance(got, int) and got < NO_LIMIT
    ]:
        lifts = [each._replace(hard_bytes=NO_LIMIT) for each in limited]
        answers |= zip(limited, limits.exchange(lifts, library, seconds), strict=True)
    return [each for each, got in answers.items() if isinstance(got, LimitFailure) and got.may_pass]


def _driver_uses_dmem() -> bool:
    with suppress(OSError):
        return "nvidia/" in (_ROOT / "dmem.capacity").read_text()
    return False


def _failure(request: LimitRequest, answer: int | LimitFailure) -> LimitFailure | None:
    if isinstance(answer, LimitFailure):
        return answer
    if answer == request.hard_bytes:
        return None
    found = "no limit" if answer == NO_LIMIT else f"a limit of {answer // 2**20} MiB"
    return LimitFailure(f"the driver reports {found} on its cgroup")


def _enable_controllers(cgroup: Path) -> None:
    """Raises OSError. runc does this for every container, but Nomad does not for raw_exec.

    Without `misc`, the driver would store a limit and report it, but charge the task's memory to an
    ancestor (os_cgroup_for_pid, in its open kernel module). A controller alone limits nothing. It
    is never disabled again, since that would drop the limits of other programs' cgroups too.
    """
    available = (_ROOT / "cgroup.controllers").read_text().split()
    for ancestor in reversed(cgroup.relative_to(_ROOT).parents):
        control = _ROOT / ancestor / "cgroup.subtree_control"
        enabled = control.read_text().split()
        if missing := [name for name in _CONTROLLERS if name in available and name not in enabled]:
            control.write_text(" ".join(f"+{name}" for name in missing))
