"""`why`, against a real scheduler."""

import json
import random
from collections import Counter
from unittest.mock import ANY

import msgspec
import pytest

from nomad_gpu.api import nomad as api
from nomad_gpu.api.jobs import Job
from nomad_gpu.cluster import reports
from nomad_gpu.cluster.scheduler.needs import needs_of
from nomad_gpu.cluster.scheduler.obstacles import obstacles
from nomad_gpu.cluster.scheduler.room import Room, uses_by_node
from nomad_gpu.sim import nomad_binary
from nomad_gpu.sim.spec import Slice
from tests.support import jobs
from tests.support import made_up_nodes as made
from tests.support.gpu_tasks import gpu_memory
from tests.support.marks import extended
from tests.support.prerequisites import obtain
from tests.support.processes import cli

A100 = "NVIDIA A100-PCIE-40GB"
NAMES = ["nvidia/gpu"] * 6 + [
    "gpu",
    "nvidia/gpu-memory",
    "nvidia/gpu-mig",
    f"nvidia/gpu/{A100}",
    "nvidia/gpu/NVIDIA L4",
]
NAMES += ["nvidia/gpu/A100", "NVIDIA/gpu", "nvidia", "nvidia/gpu/", "/gpu"]
COMPARISONS = ["=", "==", "is", "!=", "not", "<", "<=", ">", ">="]
TEXT_OPERATORS = ["regexp", "set_contains", "set_contains_all", "set_contains_any"]
VALUES = {
    "memory": [
        "16 GiB",
        "40GiB",
        "40960 MiB",
        "23034MiB",
        "42 GB",
        "22.5 GiB",
        "16000",
        "16G",
        "1 W",
    ],
    "compute_capability": ["8.0", "8", "8.9", "9.0", "7.5", ">= 8.0", "sm_80"],
    "driver_version": [
        "580.95.05",
        "535",
        ">= 535",
        "~> 580.95",
        "~> 570.1",
        "> 500, < 590",
        "< 580.95.5",
    ],
    "cuda_version": ["13.0", "12.2", ">= 12.2", "= 13", "~> 12", "!= 13.0"],
    "model": [
        A100,
        "A100",
        "L4$",
        "(?i)nvidia",
        r"\pL4\z",
        "[[:digit:]]{3}",
        f"{A100},NVIDIA L4",
        "100",
    ],
    "mig": ["true", "false", "F", "1", "no"],
    "power": ["250 W", "0.25 kW", "250", "300000 mW"],
    "pci_bandwidth": ["32768 MB/s", "30 GB/s", "30 GB"],
    "island_size": ["1", "2", "3.0", ">= 2", "two"],
    "vram": ["16 GiB"],
}


@pytest.fixture
def agent(gpu_agent, simulate):
    """Has four A100s, of which one is unhealthy and one is held by the job "trainer".

    It also has an L4, two MIG devices and a GPU that is offered by the GiB.
    """
    machine = simulate("dual-socket-8")
    machine.set(4, name="NVIDIA L4", memory_mib=23034, compute_capability="8.9", power_limit_w=None)
    machine.set(
        5,
        mig=True,
        slices=[Slice(profile="3g.20gb", gpu_instance=n, memory_mib=20096) for n in (1, 2)],
    )
    uuids = machine.uuids
    agent = gpu_agent(machine, {"memory_gpu_ids": uuids[6:7], "ignored_gpu_ids": uuids[7:]})
    machine.xid(0, 79)
    agent.wait_for(lambda: jobs.health(agent)[uuids[0]], "the fault")
    jobs.start(
        agent,
        jobs.shell_job("exec sleep 600", f'device "nvidia/gpu/{A100}" {{}}\n{gpu_memory(38)}'),
        "trainer",
    )
    return agent


def random_constraint(rng, uuids):
    if rng.random() < 0.25:
        ids = [",".join(rng.sample(uuids, rng.randint(1, 3))), "${device.attr.unique.island_0}"]
        left, right = rng.choice(
            [("${device.ids}", rng.choice(ids))] * 3
            + [
                ("${device.model}", A100),
                ("${device.vendor}", "nvidia"),
                ("${attr.kernel.name}", "linux"),
            ]
        )
        operand = rng.choice([*TEXT_OPERATORS, *TEXT_OPERATORS, "=", "!="])
    else:
        key = rng.choice(list(VALUES))
        left, right = f"${{device.attr.{key}}}", rng.choice(VALUES[key])
        operand = rng.choice(
            [
                *COMPARISONS,
                *COMPARISONS,
                *TEXT_OPERATORS,
                "version",
                "version",
                "semver",
                "is_set",
                "is_not_set",
            ]
        )
    if rng.random() < 0.1 and operand in COMPARISONS:
        left, right = right, left
    return {
        "LTarget": left,
        "RTarget": "" if operand.startswith("is_") else right,
        "Operand": operand,
    }


@pytest.mark.extended
def test_random_device_blocks_fit_exactly_when_the_scheduler_can_place_them(agent):
    rng, nomad, causes = random.Random(1), api.NomadClient({"NOMAD_ADDR": agent.address}), Counter()
    (node,) = agent.sandbox.run(lambda: list(nomad.nodes()))
    room = Room(node, agent.sandbox.run(lambda: uses_by_node(nomad.allocations()))[node.id])
    job = made.job("probe", made.group(made.task()), Datacenters=["dc1"])
    for _ in range(700):
        constraints = [
            random_constraint(rng, agent.sandbox.machine.uuids)
            for _ in range(rng.choice([0, 1, 1, 1, 2]))
        ]
        block = {
            "Name": rng.choice(NAMES),
            "Count": rng.choice([1, 1, 1, 2, 3, 4, 5]),
            "Constraints": constraints,
        }
        job["TaskGroups"][0]["Tasks"][0]["Resources"]["Devices"] = [block]
        if agent.api("validate/job", "POST", {"Job": job})["ValidationErrors"]:
            continue
        plan = agent.api(f"job/{job['ID']}/plan", "POST", {"Job": job})
        (group,) = (parsed := msgspec.convert(job, Job)).task_groups
        found = obstacles(needs_of(parsed, group), room, [room])
        assert bool(found) == bool(plan["FailedTGAllocs"]), (block, found)
        causes[found[0].check if found else "fits"] += 1
    assert len(causes) == 6
    assert min(causes.values()) >= 5


def constrained(attribute, operator, value):
    lines = f'attribute = "${{{attribute}}}"\noperator = "{operator}"\nvalue = "{value}"'
    return f'device "nvidia/gpu" {{\nconstraint {{\n{lines}\n}}\n}}'


def test_each_cause_is_told_apart_and_says_what_to_change(agent):
    def many(count):
        return f'device "nvidia/gpu/{A100}" {{ count = {count} }}'

    def why(*arguments):
        return cli("why", *arguments, sandbox=agent.sandbox, env={"NOMAD_ADDR": agent.address})

    never, uuid = "constraint-never-holds", agent.sandbox.machine.uuids[1]
    cases = [
        (many(3), "busy", "default/trainer"),
        (many(4), "unhealthy", "Xid 79"),
        (many(5), "too-many", "more than 4"),
        (gpu_memory(41), "too-many", "more than 40"),
        (f"{many(2)}\n{many(1)}", "not-together", "default/trainer"),
        ('device "nvidia/gpu/L4" {}', "no-such-device", 'write "nvidia/gpu/NVIDIA L4"'),
        (
            f'device "nvidia/gpu/{A100} MIG 3g.20gb" {{}}',
            "no-such-device",
            'write "nvidia/gpu-mig/',
        ),
        (constrained("device.attr.mig", "=", "true"), "constraint-fails", 'write "nvidia/gpu-mig"'),
        (constrained("device.attr.mig", "=", "true"), "constraint-fails", 'sets mig_type = "gpu"'),
        ('device "nvidia/gpus" {}', "no-such-device", 'write "nvidia/gpu"'),
        (
            constrained("device.attr.memory", ">=", "80 GiB"),
            "constraint-fails",
            "(there is 23034 MiB, 40960 MiB)",
        ),
        (constrained("device.attr.memory", ">=", "16000"), never, '"16000 MiB"'),
        (constrained("device.attr.driver_version", ">=", "535"), never, 'operator = "version"'),
        (
            constrained("device.attr.memroy", ">=", "1 GiB"),
            never,
            'attribute = "${device.attr.memory}"',
        ),
        (constrained("attr.kernel.name", "=", "linux"), never, "out to the task"),
        (constrained("device.model", "regexp", "100"), never, '".*100"'),
        (constrained("X", "=", "L4").replace("${X}", "device.model"), never, "${device.model}"),
        (constrained("device.ids", "=", uuid), never, "set_contains"),
    ]
    hcls = [(jobs.shell_job("true", device), *expected) for device, *expected in cases]
    hcls += [
        (
            jobs.shell_job("true").replace("memory = 32", "memory = 9999999"),
            "not-the-gpus",
            "9999999 MB of RAM",
        ),
        (jobs.shell_job("true").replace("dc1", "dc2"), "nodes-unavailable", "is in datacenter dc1"),
        (jobs.shell_job("exec sleep 600", ""), "no-device-block", "nvidia/gpu"),
    ]
    nomad = api.NomadClient({"NOMAD_ADDR": agent.address})
    for hcl, cause, words in hcls:
        job = agent.submit(hcl)
        if cause != "no-device-block":
            jobs.wait_until_blocked(agent, job)
        ((_, explanation),) = agent.sandbox.run(
            reports.job_report, nomad, "default", job
        ).explanations
        assert explanation.cause == cause
        assert words in f"{explanation.statements} {explanation.remedy}"
    jobs.wait_until_blocked(agent, agent.submit(jobs.shell_job("true", many(5)), "big"))
    assert json.loads(why("big", "--json").stdout) == {
        "namespace": "default",
        "job_id": "big",
        "verdicts": [
            {
                "task_group": "main",
                "cause": "too-many",
                "what": ANY,
                "remedy": ANY,
                "device": f"5 x nvidia/gpu/{A100}",
            }
        ],
        "warnings": [],
    }
    placed = why("trainer")
    assert (": placed\n" in placed.stdout, placed.stderr) == (True, "")
    assert why("train").returncode == 1


@pytest.mark.parametrize("version", [extended("1.4.9"), "1.11.3"])
def test_lists_are_read_whole_a_page_at_a_time(gpu_agent, monkeypatch, version):
    agent = gpu_agent(
        "rtx2080", {"replicas": 7}, binary=obtain(lambda: nomad_binary.obtain(version))
    )
    job_ids = [agent.submit(jobs.shell_job("exec sleep 600")) for _ in range(7)]
    agent.wait_for(lambda: all(jobs.in_state(agent, job, "running") for job in job_ids), "all")
    placed = [agent.allocations(job)[0]["ID"] for job in job_ids]
    monkeypatch.setattr(api, "ITEMS_PER_PAGE", 2)
    listed = agent.sandbox.run(
        lambda: list(api.NomadClient({"NOMAD_ADDR": agent.address}).allocations())
    )
    assert sorted(allocation.id for allocation in listed) == sorted(placed)
    result = cli("status", "-v", sandbox=agent.sandbox, env={"NOMAD_ADDR": agent.address})
    assert (result.stderr, "held 7/7" in result.stdout) == ("", True)


@pytest.mark.extended
def test_only_allocations_that_still_wait_are_reported(new_cluster):
    cluster = new_cluster({}, {})
    server, node_name = cluster.server, cluster.clients[0].name
    pin = f'constraint {{\nattribute = "${{node.unique.name}}"\nvalue = "{node_name}"\n}}'

    def pinned(gpus, **options):
        return jobs.shell_job(
            "exec sleep 600", f'device "nvidia/gpu" {{ count = {gpus} }}', group=pin, **options
        )

    def report(*arguments):
        return json.loads(
            cluster.run(cluster.token, *arguments, "--json", NOMAD_NAMESPACE="*").stdout
        )

    def causes(job):
        """Each cause, and whether it names the job "other" as a holder."""
        return [
            (entry["cause"], "default/other" in entry["what"])
            for entry in report("why", job)["verdicts"]
        ]

    jobs.start(server, pinned(2), "first")
    jobs.start(server, pinned(2), "other")
    jobs.wait_until_blocked(server, server.submit(pinned(1, count=5), "five"))
    server.api("job/first", "DELETE")
    server.wait_for(lambda: len(jobs.in_state(server, "five", "running")) == 2, "two of them")
    # The scheduler stores its count of those that wait only after it has placed the others.
    server.wait_for(lambda: server.api("job/five/summary")["Summary"]["main"]["Queued"] == 3, "3")
    waiting = [(group["job_id"], group["allocations"]) for group in report("status")["waiting"]]
    assert waiting == [("five", 3)]
    assert (causes("five"), causes("first")) == ([("busy", True)], [("not-running", False)])

    server.submit(pinned(1).replace("type ", "parameterized {}\ntype ", 1), "parent")
    server.api("job/parent/dispatch", "POST", {})
    server.wait_for(lambda: len(cluster.report(cluster.token).waiting) == 2, "its child to wait")
    assert causes("parent") == [("busy", True)]
