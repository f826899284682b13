"""The guard under real Nomad and a real Docker daemon. Each test shares them among its jobs."""

import json
import uuid

import pytest
from msgspec.structs import replace

from nomad_gpu.tasks.cgroups import allocation_of
from tests.guard import engines
from tests.guard.cluster import EVERY_GPU, Cluster
from tests.guard.engines import CUDA_IMAGE
from tests.guard.host import TIMEOUT, Host, grants_in
from tests.support import jobs
from tests.support.gpu_tasks import GpuTasks, gpu_memory
from tests.support.prerequisites import need_command
from tests.support.processes import alive, cli
from tests.support.waiting import until

pytestmark = pytest.mark.timeout(900)  # with the wait for another test's Docker daemon

TEMPLATE = """template {
  data        = "NVIDIA_VISIBLE_DEVICES=all"
  destination = "local/env"
  env         = true
}"""
SYS_ADMIN = 'cap_add = ["sys_admin"]'
UNRESERVED = 'has not reserved; remove that from the job, and add `device \\"nvidia/gpu\\" {}`'


@pytest.fixture
def new_cluster(cleanup, new_agent, new_directory):
    def start(machine, *, guarded=True, dev=True, docker_config="", client_config="", **settings):
        need_command("dockerd")
        agent = new_agent(machine, files=True, cgroups=True, dev=dev)
        host = Host(agent.sandbox, new_directory(), agent.state_dir)
        cleanup.callback(host.close)
        agent.add_plugin(settings)
        daemon = {"runtimes": {"nvidia": {"path": str(host.toolkit)}}}
        if guarded:
            daemon = json.loads(engines.example("daemon.json"))
            lines = engines.example("agent.hcl")
            lines = lines.replace("allow_runtimes =", f"{docker_config}\nallow_runtimes =")
            (agent.config_dir / "docker.hcl").write_text(
                f"{lines}\nclient {{\n{client_config}\n}}\n"
            )
        docker = cleanup.enter_context(engines.Docker(agent.sandbox, agent.folder, daemon))
        cleanup.push(agent)  # its tasks must stop while Docker is still there
        agent.start()
        agent.wait_for(agent.device_groups, "GPUs", TIMEOUT)
        agent.wait_for(lambda: agent.node()["Drivers"]["docker"]["Healthy"], "Docker", TIMEOUT)
        return Cluster(agent, host, docker)

    return start


def device(path, inside=None):
    return f'devices = [{{ host_path = "{path}", container_path = "{inside or path}" }}]'


def env(variables):
    return "env {\n" + "".join(f'{name} = "{value}"\n' for name, value in variables.items()) + "}"


@pytest.mark.extended
def test_without_the_guard_any_job_takes_any_gpu(new_cluster):
    cluster = new_cluster("nvlink-pairs-4", guarded=False)
    by_image = cluster.submit(image=CUDA_IMAGE, config='runtime = "nvidia"')
    by_env = cluster.submit(config='runtime = "nvidia"', task=EVERY_GPU)
    by_template = cluster.submit(1, task=TEMPLATE)
    by_device = cluster.submit(config=device("/dev/nvidia2"))
    modest = cluster.submit()
    for job in (by_image, by_env, by_template):
        assert cluster.report(job).opens >= cluster.host.gpus
    assert cluster.report(by_device).opens == {"/dev/nvidia2"}
    assert cluster.report(modest).opens == set()
    cluster.assert_has_only_its_own(cluster.submit(1))


def test_no_gpu_is_gained_by_asking(new_cluster):
    cluster = new_cluster(
        "dual-socket-8", docker_config='allow_caps = ["dac_override", "mknod", "sys_admin"]'
    )
    host, nvidia = cluster.host, 'runtime = "nvidia"'
    owner = cluster.submit(1, stay=True, task=env({"NOMAD_ALLOC_ID": uuid.uuid4()}))
    token = grants_in(cluster.assert_has_only_its_own(owner).env)
    assert len(token) == 1

    # The owner's variable lies, but its cgroup and mounts still lead to its allocation.
    (container,) = json.loads(cluster.docker.api("GET", "containers/json"))
    details = json.loads(cluster.docker.api("GET", f"containers/{container['Id']}/json"))
    assert allocation_of(details["State"]["Pid"]) == cluster.allocation(owner)["ID"]

    theirs = f"/dev/nvidia{host.minors[cluster.reserved(owner)[0]]}"
    alias = host.directory / "innocent"
    alias.symlink_to(theirs)
    posing = f"local/{cluster.allocation(owner)['ID']}"
    disguise = f"""volumes = [
      "{posing}/alloc:/alloc", "{posing}/main/local:/local", "{posing}/main/secrets:/secrets"
    ]"""
    moved = {"NOMAD_ALLOC_DIR": "/a", "NOMAD_TASK_DIR": "/b", "NOMAD_SECRETS_DIR": "/c"}
    moved |= {"NOMAD_ALLOC_ID": cluster.allocation(owner)["ID"], "NVIDIA_VISIBLE_DEVICES": "all"}

    with_their_own = [
        cluster.submit(2),
        cluster.submit(1, image=CUDA_IMAGE, config=nvidia, task=TEMPLATE),
        cluster.submit(1, task=env(token | {"DOCKER_RESOURCE_GPU": "all"})),
    ]
    with_none = {
        "env": cluster.submit(config=nvidia, task=EVERY_GPU),
        "image": cluster.submit(image=CUDA_IMAGE, config=nvidia),
        "template": cluster.submit(config=nvidia, task=TEMPLATE),
        "made-up token": cluster.submit(task=env({"NOMAD_GPU_GRANT_0": "0" * 64})),
        "copied token": cluster.submit(task=env(token)),
        "as no task": cluster.submit(config=nvidia, task=env(moved)),
        "as the owner": cluster.submit(config=disguise, task=env(token | moved)),
    }
    refused = {
        cluster.submit(1, config=disguise, task=env(moved)): "directories of several allocations",
        cluster.submit(config=device(theirs)): UNRESERVED,
        cluster.submit(1, config=device(alias, "/dev/innocent")): UNRESERVED,
        cluster.submit(config='runtime = "runc"'): 'runtime \\"runc\\" is not allowed',
    }
    privileged = cluster.submit(config=f"{SYS_ADMIN}\n{nvidia}", task=EVERY_GPU)

    for job in with_their_own:
        cluster.assert_has_only_its_own(job)
    assert len(cluster.reserved(with_their_own[0])) == 2
    for way, job in with_none.items():
        report = cluster.report(job)
        assert (report.opens, report.env["NVIDIA_VISIBLE_DEVICES"]) == (set(), "void"), way
    for job, message in refused.items():
        assert message in cluster.refusal(job)
    assert cluster.report(privileged).opens >= host.gpus
    noted = f"allocation {cluster.allocation(privileged)['ID']}: the task is privileged"
    host.wait_for_syslog(noted)

    # Containers from outside Nomad get what they got before, even with no state_dir to look at.
    host.configure(state_dir="/nonexistent", privileged="refuse")
    probe = ["sh", "/probe.sh"], [f"PROBE={host.probe}", "NVIDIA_VISIBLE_DEVICES=all"]
    plain = host.report(cluster.docker.run(*probe))
    assert (plain.opens, plain.env["NVIDIA_VISIBLE_DEVICES"]) == (set(), "all")
    assert host.report(cluster.docker.run(*probe, Runtime="nvidia")).opens == host.gpus

    needy, modest = cluster.submit(1), cluster.submit(image=CUDA_IMAGE)
    privileged = cluster.submit(config=SYS_ADMIN)
    assert "cannot read /nonexistent/grants.json" in cluster.refusal(needy)
    assert cluster.report(modest).opens == set()
    assert "a privileged task (CAP_SYS_ADMIN)" in cluster.refusal(privileged)


def test_a_grant_lasts_until_its_gpu_is_reserved_again(new_cluster, new_directory):
    volume = new_directory()
    (volume / "file").write_text("env FROM_THE_VOLUME=yes\n")
    client_config = f'host_volume "data" {{ path = "{volume}" }}'
    client_config += f'\nchroot_env {{ "{need_command("busybox")}" = "/bin/sh" }}'
    cluster = new_cluster("rtx2080", dev=False, client_config=client_config)
    agent = cluster.agent
    in_exec = jobs.run(agent, jobs.shell_job("echo /dev/nvidia*", driver="exec"))
    assert set(in_exec.split()) == cluster.host.nodes_for(*cluster.host.machine.uuids)
    first = cluster.submit(
        1,
        group='volume "data" {\ntype = "host"\nsource = "data"\n}',
        task='volume_mount {\nvolume = "data"\ndestination = "/data"\n}',
        stay=True,
    )
    before = cluster.assert_has_only_its_own(first)
    assert before.env["FROM_THE_VOLUME"] == "yes"
    holder = f"held by default/{first}, allocation {cluster.allocation(first)['ID'][:8]}"
    until(lambda: holder in cluster.listed(), TIMEOUT)

    # From here on Nomad leaves the device nodes out, so only the guard can supply them.
    cluster.wait_until_running(first)
    agent.stop()
    cluster.start_agent()
    cluster.restart(first)
    after = cluster.assert_has_only_its_own(first)
    assert after.env["FROM_THE_VOLUME"] == "yes"
    assert after.env["HOSTNAME"] != before.env["HOSTNAME"]

    agent.api(f"job/{first}", "DELETE")
    cluster.assert_has_only_its_own(cluster.submit(1))
    # With the bindings gone, only its revocation stands between the old token and the GPU.
    (cluster.host.settings["bindings_dir"] / "bindings.json").unlink()
    assert cluster.report(cluster.submit(task=env(grants_in(before.env)))).opens == set()


def test_a_task_that_restarts_has_its_own_gpu_or_is_refused(new_cluster):
    cluster = new_cluster("nvlink-pairs-4", dev=False)
    agent, machine = cluster.agent, cluster.host.machine
    submitted = [cluster.submit(1, stay=True) for _ in machine.uuids]
    for job in submitted:
        cluster.assert_has_only_its_own(job)
        cluster.wait_until_running(job)
    by_gpu = {cluster.reserved(job)[0]: job for job in submitted}
    gone, shifted, unmoved, forgotten = (by_gpu[gpu] for gpu in machine.uuids)
    agent.stop()
    cluster.start_agent()  # from here on Nomad leaves the device nodes out

    # The driver is reloaded, and a GPU does not return. NVIDIA's table keeps the old numbers.
    assert cli("release", "--state-dir", agent.state_dir).returncode == 0
    with machine.edit() as spec:
        spec.gpus[1].minor, spec.gpus[0].minor = spec.gpus[0].minor, spec.gpus[1].minor
    cluster.restart(shifted)
    assert "its CDI file is out of date" in cluster.refusal(shifted)
    with machine.edit() as spec:
        spec.gpus = [replace(gpu, nvlinks=[]) for gpu in spec.gpus[1:]]
    cluster.restart(gone)
    assert "the driver no longer has" in cluster.refusal(gone)
    cluster.restart(unmoved)
    assert cluster.report(unmoved).opens == cluster.host.nodes_for(*cluster.reserved(unmoved))

    agent.stop()
    (agent.state_dir / "grants.json").write_text("{")
    cluster.start_agent()
    cluster.restart(forgotten)
    # Its token is worth nothing now, but Nomad's state file says which GPU is its own.
    assert cluster.report(forgotten).opens == cluster.host.nodes_for(*cluster.reserved(forgotten))


@pytest.mark.extended
def test_twenty_tasks_starting_at_once_each_get_their_own(new_cluster, simulate):
    machine = simulate("rtx2080")
    with machine.edit() as spec:
        spec.gpus = [
            replace(
                spec.gpus[0],
                uuid=f"GPU-{uuid.UUID(int=number + 1)}",
                minor=(number * 7) % 20,
                pci_address=f"0000:{number + 1:02x}:00.0",
            )
            for number in range(20)
        ]
    cluster = new_cluster(machine)
    job = cluster.submit(1, image=CUDA_IMAGE, count=20, stay=True)
    agent = cluster.agent
    agent.wait_for(lambda: len(agent.allocations(job)) == 20, "placement", TIMEOUT)
    opened = set()
    for allocation in agent.allocations(job):
        report = cluster.report(job, allocation)
        assert report.opens == cluster.host.nodes_for(*jobs.device_ids(agent, allocation))
        opened |= report.opens
    assert opened >= cluster.host.gpus
    bindings = json.loads((cluster.host.settings["bindings_dir"] / "bindings.json").read_text())
    assert sorted(bindings["allocations"].values()) == sorted(
        allocation["ID"] for allocation in agent.allocations(job)
    )


def test_a_slot_grants_its_own_gpu_whatever_moves_later(new_cluster):
    cluster = new_cluster("nvlink-pairs-4", dev=False, access="guarded")
    first = cluster.submit(1, stay=True)
    before = cluster.report(first)
    assert before.opens == cluster.host.nodes_for(before.env["NOMAD_GPU_UUIDS"])
    others = []
    for _ in range(2):
        others.append(cluster.report(job := cluster.submit(1)))
        # An agent that restarts before it has reported a task's end never does.
        cluster.agent.wait_for(lambda job=job: jobs.in_state(cluster.agent, job, "complete"), "it")
    cluster.wait_until_running(first)
    cluster.agent.stop()
    (cluster.agent.state_dir / "slots.json").unlink()
    cluster.start_agent()
    cluster.restart(first)
    assert cluster.report(first).opens == before.opens
    for report in others:
        assert report.opens == cluster.host.nodes_for(report.env["NOMAD_GPU_UUIDS"]) != before.opens


def test_containers_with_shares_have_only_the_gpu_that_was_chosen_for_them(new_cluster):
    cluster = new_cluster("nvlink-pairs-4", dev=False, memory_on_demand=True)
    shares = [cluster.submit(gpu_memory(gib), stay=True) for gib in (4, 20)]
    first, second = map(cluster.report, shares)
    whole = cluster.report(cluster.submit('device "nvidia/gpu" { count = 3 }'))
    assert first.opens == second.opens == cluster.host.nodes_for(first.env["NOMAD_GPU_UUIDS"])
    assert first.env["NOMAD_GPU_UUIDS"] not in whole.env["NOMAD_GPU_UUIDS"]
    cluster.restart(shares[0])
    assert cluster.report(shares[0]).opens == first.opens


def test_a_container_that_overruns_its_gpu_memory_is_killed_and_no_other(new_cluster):
    cluster = new_cluster("nvlink-pairs-4", dev=False, memory_gpu_ids=["0000:01:00.0"])
    node, (shared_gpu, *others) = GpuTasks(cluster.agent), cluster.host.machine.uuids

    def start(device, task=""):
        return node.start(lambda command: cluster.submit(device, task=task, stay=command))

    tasks = {gib: start(gpu_memory(gib)) for gib in (4, 20)}
    posing = TEMPLATE.replace("NVIDIA_VISIBLE_DEVICES=all", f"NOMAD_ALLOC_ID={tasks[4][0]['ID']}")
    tasks[10] = start(gpu_memory(10), posing)
    plain, whole = start(1)
    for gib, (allocation, process) in tasks.items():
        report = cluster.report(None, allocation)
        assert report.opens == cluster.host.nodes_for(shared_gpu)
        assert report.env["NOMAD_GPU_MEMORY_MIB"] == str(gib * 1024)
        node.use(process, gib * 1024)
    assert cluster.report(None, plain).env["NOMAD_GPU_UUIDS"] in others
    waiting = cluster.submit(gpu_memory(20))
    jobs.wait_until_blocked(cluster.agent, waiting)
    node.use(tasks[10][1], 12288)
    until(lambda: not alive(tasks[10][1]), TIMEOUT)
    assert cluster.report(waiting).opens == cluster.host.nodes_for(shared_gpu)
    assert node.overruns == {tasks[10][0]["ID"]: None}
    assert all(map(alive, [tasks[4][1], tasks[20][1], whole]))
