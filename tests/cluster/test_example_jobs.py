"""The examples that span nodes, as a user runs them: under ACLs and TLS, and with no Consul."""

import json

import pytest

from tests.support import conda, jobs

PYTORCH = {"pytorch-cpu": "2.14.1", "python": "3.13"}


def run_example(cluster, repository, name, **variables):
    server = cluster.server
    user = cluster.token_with("user", 'namespace "default" { policy = "write" }')
    server.environment |= cluster.environment(user)
    options = (f"-var={key}={value}" for key, value in variables.items())
    server.cli("job", "run", "-detach", *options, f"{repository}/examples/jobs/{name}.nomad.hcl")


def ended(server, job, count):
    def all_ended():
        allocations = jobs.in_state(server, job, "complete", "failed")
        return len(allocations) == count and sorted(allocations, key=lambda one: one["Name"])

    return server.wait_for(all_ended, f"{count} allocations to end", jobs.TIMEOUT)


def events(allocation):
    return [event["Type"] for event in allocation["TaskStates"]["main"]["Events"]]


def run_torchrun_with_one_node_late(cluster, repository, torchrun):
    """Returns when the second part can be placed, having seen that the first waits for it."""
    server, late = cluster.server, cluster.clients[1].node()["ID"]
    server.api(f"node/{late}/eligibility", "POST", {"Eligibility": "ineligible"})
    run_example(cluster, repository, "torchrun", torchrun=torchrun)

    def waits():
        return [
            allocation
            for allocation in server.allocations("torchrun")
            if allocation["TaskStates"] and {"Template", "Started"} & set(events(allocation))
        ]

    (first,) = server.wait_for(waits, "the first part to wait")
    assert "Started" not in events(first)
    server.api(f"node/{late}/eligibility", "POST", {"Eligibility": "eligible"})


def test_torchruns_parts_start_together_and_agree_on_the_master(
    new_cluster, new_directory, repository
):
    cluster, directory = new_cluster({}, {}), new_directory()
    server, torchrun = cluster.server, directory / "torchrun"
    # Like the real one, it does not end before the other part has started.
    torchrun.write_text(f"""#!/bin/sh
        echo $PET_NODE_RANK $PET_NNODES $PET_NPROC_PER_NODE $PET_MASTER_ADDR:$PET_MASTER_PORT $1
        touch {directory}/$PET_NODE_RANK
        {jobs.waiting_for(directory / "0")}
        {jobs.waiting_for(directory / "1")}
    """)
    torchrun.chmod(0o755)
    run_torchrun_with_one_node_late(cluster, repository, torchrun)
    parts = ended(server, "torchrun", 2)
    assert len({part["NodeID"] for part in parts}) == 2
    (port,) = server.api(f"allocation/{parts[0]['ID']}")["AllocatedResources"]["Shared"]["Ports"]
    assert [jobs.output(server, part) for part in parts] == [
        f"{rank} 2 2 127.0.0.1:{port['Value']} local/all_reduce.py" for rank in (0, 1)
    ]
    assert [part["ClientStatus"] for part in parts] == ["complete"] * 2


@pytest.mark.extended
@pytest.mark.timeout(1200)  # it may have to install PyTorch
def test_torchrun_adds_up_the_ranks_with_the_real_pytorch(new_cluster, repository):
    torchrun = conda.program("torchrun", "pytorch", PYTORCH)
    cluster = new_cluster({}, {})
    run_torchrun_with_one_node_late(cluster, repository, torchrun)
    parts = ended(cluster.server, "torchrun", 2)
    assert [part["ClientStatus"] for part in parts] == ["complete"] * 2
    for part, ranks in zip(parts, ((0, 1), (2, 3)), strict=True):
        lines = jobs.output(cluster.server, part).splitlines()
        assert sorted(line for line in lines if line.startswith("rank")) == [
            f"rank {rank} on cpu: the ranks add up to 6" for rank in ranks
        ]


def test_a_sweep_runs_each_trial_once_on_fewer_gpus_than_trials(gpu_agent, repository):
    agent = gpu_agent("rtx2080")
    path = repository / "examples/jobs/sweep.nomad.hcl"
    agent.cli("job", "run", "-detach", '-var=learning_rates=["1e-3"]', str(path))
    (uuid,) = agent.sandbox.machine.uuids
    assert {
        trial["TaskGroup"]: jobs.output(agent, trial) for trial in ended(agent, "sweep", 2)
    } == {
        f"rate-1e-3-batch-{size}": f"--learning-rate 1e-3 --batch-size {size} on {uuid}"
        for size in (32, 128)
    }


@pytest.mark.extended
def test_a_sweep_tries_a_failed_trial_once_more_and_finishes_the_others(new_cluster, repository):
    cluster = new_cluster({})
    command = ["/bin/sh", "-c", '[ "$2 $4" != "0.01 32" ]', "trial"]
    run_example(cluster, repository, "sweep", command=json.dumps(command))
    trials = ended(cluster.server, "sweep", 7)
    failed = [trial["TaskGroup"] for trial in trials if trial["ClientStatus"] == "failed"]
    assert failed == ["rate-0.01-batch-32"] * 2
    assert len({trial["TaskGroup"] for trial in trials}) == 6
    cluster.server.wait_for(lambda: cluster.server.api("job/sweep")["Status"] == "dead", "its end")
