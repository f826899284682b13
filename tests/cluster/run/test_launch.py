"""launch.sh, under each shell that a node may have as /bin/sh."""

import os
import signal
import subprocess

import pytest

from nomad_gpu.cluster.run import job_file
from nomad_gpu.cluster.run.request import Request
from tests.support.prerequisites import need_command


@pytest.fixture(params=["dash", "bash", "busybox"])
def launch(request, tmp_path, cleanup):
    def start(script, program="sh", **env):
        asked = Request(job_id="job", command=(program, "-c", script))
        _, *arguments = job_file.launcher(asked, "bare")
        process = subprocess.Popen(
            ["sh", *arguments],
            executable=need_command(request.param),
            env={"PATH": os.environ["PATH"], "NOMAD_TASK_DIR": str(tmp_path)} | env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        cleanup.enter_context(process)
        cleanup.callback(lambda: process.poll() is None and os.killpg(process.pid, signal.SIGKILL))
        return process

    return start


def test_it_runs_once_adds_no_words_and_keeps_variables(launch):
    first = launch("echo $mode $name $status; kill -s KILL $$", mode="a", name="b", status="c")
    assert (first.communicate(timeout=60), first.returncode) == (("a b c\n", ""), 137)
    second = launch("echo again")
    assert (second.communicate(timeout=60)[0], second.returncode) == ("", 125)


@pytest.mark.parametrize("name", ["INT", "USR1"])
def test_a_signal_is_passed_on_and_the_status_is_still_the_commands(launch, name):
    process = launch(f"trap 'sleep 0.1; exit 3' {name}; echo ready; while :; do sleep 0.05; done")
    assert process.stdout.readline() == "ready\n"
    process.send_signal(signal.Signals[f"SIG{name}"])
    assert process.wait(60) == 3


def test_a_script_may_kill_its_own_group(launch):
    # The pause gives a second SIGTERM, from the launcher, the time to arrive.
    process = launch("trap 'echo TERM' TERM; kill 0; sleep 0.1; exit 3")
    assert (process.communicate(timeout=60), process.returncode) == (("TERM\n", ""), 3)


def test_a_file_that_is_not_executable_is_not_said_to_be_missing(launch, tmp_path):
    (file := tmp_path / "train.py").touch()
    process = launch("", program=str(file))
    assert "train.py is not executable" in process.communicate(timeout=60)[1]
    assert process.returncode == 125
