"""`nomad-gpu run --image`, under real Docker with the guard."""

import hashlib
import json
import signal

import pytest

from nomad_gpu.sim import nomad_binary
from tests.cluster.run.rig import NEARLY_FULL_DISK, Client, Terminal, run
from tests.guard import engines
from tests.guard.host import Host
from tests.support.prerequisites import need_command, obtain

pytestmark = pytest.mark.extended
IMAGE = ("--image", engines.CUDA_IMAGE)  # it asks for every GPU, which the guard would refuse


@pytest.fixture(params=["1.7.7", "1.11.3"])
def agent(request, cleanup, new_agent, new_directory):
    need_command("dockerd")
    binary = obtain(nomad_binary.obtain, request.param)
    agent = new_agent("nvlink-pairs-4", files=True, cgroups=True, dev=False, binary=binary)
    cleanup.callback(Host(agent.sandbox, new_directory(), agent.state_dir).close)
    agent.add_plugin()
    (agent.config_dir / "docker.hcl").write_text(engines.example("agent.hcl") + NEARLY_FULL_DISK)
    (agent.config_dir / "01-raw-exec.hcl").unlink()
    daemon = json.loads(engines.example("daemon.json"))
    cleanup.enter_context(engines.Docker(agent.sandbox, agent.folder, daemon))
    cleanup.push(agent)  # its tasks must stop while Docker is still there
    agent.start()
    agent.wait_for(agent.device_groups, "GPUs")
    agent.wait_for(lambda: agent.node()["Drivers"]["docker"]["Healthy"], "Docker")
    return agent


def test_a_container_behaves_like_the_command(agent):
    assert "give --image" in run(agent, "true")[2]

    script = 'pwd; echo "$0"; busybox grep -o "shm .*size=[0-9]*k" /proc/mounts >&2; exit 3'
    options = ("--ram", "1GiB", "--chdir", "/bin", "--time", "1h")
    status, stdout, stderr = run(agent, *IMAGE, *options, "--", "sh", "-c", script, "${x} %{y}")
    assert (status, stdout) == (3, b"/bin\n${x} %{y}\n"), stderr
    assert stderr.endswith(f"size={2**20}k\n")

    with Client(agent, *IMAGE, "--", "sh", "-c", "echo ready; sleep 600; echo no") as client:
        client.wait_for("ready")
        client.process.send_signal(signal.SIGINT)
        assert (client.wait(), client.stdout) == (-signal.SIGINT, b"ready\n")

    status, _, stderr = run(agent, *IMAGE, "--time", "1s", "sleep", "600")
    assert status == 124, stderr
    assert run(agent, *IMAGE, "nonesuch")[0] == 125

    with Terminal(agent, *IMAGE, "--", "sh") as client:
        client.wait_for("# ")
        client.send_keys("echo ${NOMAD_GPU_UUIDS%%-*}-given; exit 5\r")
        client.wait_for("GPU-given")
        assert client.wait() == 5, client.stderr


@pytest.mark.parametrize("user", ["0", "1000"])
def test_a_burst_of_binary_output_arrives_whole(agent, user):
    script = (
        "f=$NOMAD_TASK_DIR/f; head -c 40000000 /dev/urandom >$f; busybox md5sum <$f >&2; cat $f"
    )
    status, stdout, stderr = run(agent, *IMAGE, "--user", user, "--", "sh", "-c", script)
    assert (status, len(stdout)) == (0, 40_000_000)
    assert stderr == f"{hashlib.md5(stdout).hexdigest()}  -\n"
