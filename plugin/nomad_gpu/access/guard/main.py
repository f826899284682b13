"""The entry point: decides who runs the container, and becomes that program."""

import os
import signal
import sys

from nomad_gpu.access.guard import config
from nomad_gpu.access.guard.call import Call
from nomad_gpu.errors import Error


def main() -> int:
    """Returns only to refuse."""
    call = Call(sys.argv[1:])
    try:
        _hand_over(call, config.load())
    except Error as error:
        message = str(error)
    except Exception as error:  # noqa: BLE001
        message = f"internal error, so the container is refused; please report it: {error!r}"
    from nomad_gpu.access.guard import log

    log.write(call, "error", message)
    return 1


def _hand_over(call: Call, settings: config.Config) -> None:
    program = runtime = settings.runtime()
    if call.starts_a_container:
        from nomad_gpu.access.guard import bundle

        if bundle.prepare(call, settings) and (nvidia := settings.nvidia_runtime()):
            program = nvidia
            # It looks for a low-level runtime by name, and must find the one that we use.
            folders = [runtime.rpartition("/")[0], *os.get_exec_path()]
            os.environ["PATH"] = ":".join(dict.fromkeys(folders))
    # Python ignores these, which whatever it executes would inherit.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(program, [program, *call.arguments])
    except OSError as error:
        raise Error(f"cannot run {program} ({error.strerror}); check {config.path()}") from None
