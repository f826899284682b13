"""The entry point: decides which runtime gets the engine's call, and passes the call on."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

from nomad_gpu.errors import Error
from nomad_gpu.isolation.guard import config
from nomad_gpu.isolation.guard.runc_args import RuncArgs


def main() -> int:
    args = RuncArgs(sys.argv[1:])
    try:
        return _hand_over(args, config.load())
    except Error as error:
        message = str(error)
    except Exception as error:  # noqa: BLE001
        message = f"internal error, so the container is refused; please report it: {error!r}"
    from nomad_gpu.isolation.guard import log

    log.write(args, "error", message)
    return 1


def _hand_over(args: RuncArgs, settings: config.GuardConfig) -> int:
    """Usually replaces this process with the runtime, and so does not return.

    The guard waits only while a GPU task is created: to check the work of NVIDIA's runtime, and to
    limit the task's memory.
    """
    program = runtime = settings.runtime()
    check_after = limit_memory = None
    if args.starts_a_container:
        from nomad_gpu.isolation.guard import bundle

        handover = bundle.prepare(args, settings)
        limit_memory = handover.limit_memory
        if handover.to_nvidia and (nvidia := settings.nvidia_runtime()):
            program, check_after = nvidia, handover.check_after
            # NVIDIA's runtime looks for runc or crun by name, and must find the one that we use.
            directories = [runtime.rpartition("/")[0], *os.get_exec_path()]
            if check_after and not runtime.endswith("/runc"):
                directories.insert(0, _directory_posing_as_runc(runtime, settings.bindings_dir))
            os.environ["PATH"] = ":".join(dict.fromkeys(directories))
    # Python ignores these signals, and any program that it executes would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        if not (check_after or limit_memory) or args.command != "create":
            os.execv(program, [program, *args.arguments])
        # A container that is created runs nothing until `start`, so it can still be refused.
        if failure := _run(program, args.arguments):
            return failure
    except OSError as error:
        raise Error(f"cannot run {program} ({error.strerror})", f"check {config.path()}") from None
    if check_after:
        _delete_unless(check_after, runtime, args)
    if limit_memory:
        limit_memory()
    return 0


def _delete_unless(passes: Callable[[], None], runtime: str, args: RuncArgs) -> None:
    try:
        passes()
    except Exception:
        _run(runtime, args.deletion)
        raise


def _directory_posing_as_runc(runtime: str, bindings_dir: str) -> str:
    """A directory in which this runtime has the names that NVIDIA's runtime tries before crun.

    Otherwise that would create a container of Podman's with runc, and crun could not start it.
    """
    directory = f"{bindings_dir}/runtime{runtime.replace('/', '-')}"
    os.makedirs(directory, 0o700, exist_ok=True)  # noqa: PTH103
    for name in ("docker-runc", "runc"):
        with suppress(FileExistsError):
            os.symlink(runtime, f"{directory}/{name}")  # noqa: PTH211
    return directory


def _run(program: str, arguments: list[str]) -> int:
    """Runs the program, and returns its exit status as a shell would give it."""
    _, status = os.waitpid(os.posix_spawn(program, [program, *arguments], os.environ), 0)
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code
