"""`memory_on_demand` while the servers cannot hear that a GPU is withdrawn."""

import time

import psutil
import pytest

from nomad_gpu.node import client as control
from tests.support import jobs
from tests.support.gpu_tasks import gpu_memory

ALL_FOUR = 'device "nvidia/gpu" { count = 4 }'


@pytest.mark.extended
def test_a_whole_job_that_is_placed_on_a_gpu_with_shares_waits_and_then_runs(new_cluster, cleanup):
    cluster = new_cluster({"memory_on_demand": True})
    (node,), server = cluster.clients, cluster.server
    done, frozen = node.folder / "done", psutil.Process(server.process.pid)
    share = server.submit(jobs.shell_job(jobs.waiting_for(done), gpu_memory(10)))

    def status():
        return control.ask(node.state_dir, control.GetStatus()).status

    # The server is frozen before the client's next update, and is killed without reading it.
    node.wait_for(lambda: status().waiting, "a GPU to be withdrawn")
    frozen.suspend()
    cleanup.callback(lambda: frozen.is_running() and frozen.resume())
    node.wait_for(lambda: jobs.holders(node), "the share to start")
    client = psutil.Process(node.process.pid)
    cleanup.callback(client.resume)
    client.suspend()
    frozen.kill()
    server.process.wait()
    server.start()
    whole = server.submit(jobs.shell_job(f"test -e {done} && echo served", ALL_FOUR))
    (placed,) = server.wait_for(lambda: server.allocations(whole), "a placement")
    client.resume()

    (task,) = node.wait_for(lambda: status().waiting, "the whole job to wait", jobs.TIMEOUT)
    assert (task.holder.alloc_id, task.gib) == (placed["ID"], None)
    time.sleep(3)  # for a Reserve that would be wrongly served
    done.touch()
    assert jobs.result(server, whole) == "served"
    assert jobs.wait_until_ended(server, share)["ClientStatus"] == "complete"
