"""`nomad-gpu run --gpu-memory`, with each way in which a node offers GPUs by the GiB."""

import signal
from contextlib import ExitStack

import pytest

from tests.cluster.run.rig import Client, until_file
from tests.support import jobs

pytestmark = pytest.mark.extended
SHOW = "echo $NOMAD_GPU_UUIDS $NOMAD_GPU_MEMORY_MIB MiB"


@pytest.mark.parametrize("settings", [{"memory_gpu_ids": ["all"]}, {"memory_on_demand": True}])
def test_shares_pack_onto_few_gpus(gpu_agent, settings):
    agent = gpu_agent("nvlink-pairs-4", settings, dev=False)
    with ExitStack() as stack:
        clients = []
        for _ in range(5):
            client = Client(agent, "--gpu-memory", "10GiB", "sh", "-c", f"{SHOW}; sleep 600")
            clients.append(stack.enter_context(client))
            client.wait_for(" 10240 MiB")
        gpus = [client.stdout.split()[0] for client in clients]
    assert sorted(map(gpus.count, set(gpus))) == [1, 4]


def test_a_share_that_waits_on_its_node_says_so_and_may_be_moved(gpu_agent):
    agent = gpu_agent("h200", {"memory_on_demand": True}, dev=False)
    go, share = agent.folder / "go", ("--gpu-memory", "10GiB", "sh", "-c", SHOW)
    with Client(agent, *share) as moved, Client(agent, *share) as impatient:
        for client in (moved, impatient):
            agent.wait_for(client.allocations, "its placement")
        # This comes before the servers hear that the GPU is withdrawn, and a whole job wins.
        jobs.start(agent, jobs.shell_job(until_file(go)))
        moved.wait_for("other tasks have taken the GPUs")
        impatient.process.send_signal(signal.SIGINT)
        assert (impatient.wait(), impatient.stdout) == (125, b"")
        impatient.wait_until_released()
        agent.api(f"allocation/{moved.allocations()[0]['ID']}/stop", "POST")
        agent.wait_for(lambda: moved.allocations()[0]["ClientStatus"] != "pending", "its end")
        go.touch()
        assert moved.wait() == 0, moved.stderr
        assert moved.stdout.decode() == f"{agent.sandbox.machine.uuids[0]} 10240 MiB\n"
        assert len(moved.allocations()) == 2
