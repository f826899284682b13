"""For generated jobs and clusters, all that `why` says is true, and its advice gets the job placed.

ADVICE_SEEDS=1000 tries that many for each Nomad, and ADVICE_SEEDS=7:8 only the seed 7.
"""

import os
import random
from collections import Counter

import pytest

from nomad_gpu.cluster import reports
from nomad_gpu.cluster.why import steps
from tests.cluster.advice import follow, generate
from tests.cluster.advice.statements import Statements
from tests.support.marks import extended

MAX_ROUNDS = 60  # where the scheduler has a choice, each allocation can be a toss of a coin


def scheduler_has_a_choice(job):
    """With several blocks or groups, what the scheduler gives one can leave too little for another,
    and it never goes back. `why` must then be asked again."""
    first, *others = job["TaskGroups"]
    return bool(others) or len(first["Tasks"][0]["Resources"]["Devices"]) > 1


def is_placed(server, job):
    wanted = [each for each in server.allocations(job["ID"]) if each["DesiredStatus"] == "run"]
    counts = Counter(each["TaskGroup"] for each in wanted)
    return all(counts[group["Name"]] >= group["Count"] for group in job["TaskGroups"])


def ask_why(server, job):
    """Each explanation, after its task group."""
    report = server.inside(reports.job_report, server.client, "default", job["ID"])
    groups = {group["Name"]: group for group in job["TaskGroups"]}
    return [(groups[name], explanation) for name, explanation in report.explanations]


def take_advice(server, job, explanations, rng):
    advice = [(group, step) for group, explanation in explanations for step in explanation.steps]
    edits = [(group, step) for group, step in advice if isinstance(step, steps.JobStep)]
    actions = [step for _, step in advice if not isinstance(step, steps.JobStep | steps.AwaitOwn)]
    for group, step in edits:
        follow.edit(job, group, step)
    if edits:
        follow.tidy(job)
        server.run(job)
    if ends := [step for step in actions if isinstance(step, steps.EndJob)]:
        actions.remove(last := rng.choice(ends))
        actions.insert(len(actions) - isinstance(actions and actions[-1], steps.Evaluate), last)
    for step in actions:
        if ends and step is last and job["Type"] != "system" and not scheduler_has_a_choice(job):
            assert not server.can_place(job), f"it did not need to {step}"
        follow.act(server, step)
    return [(group, step) for group, step in advice if isinstance(step, steps.AwaitOwn)]


def take_turns(server, job, at_once):
    """Lets the job's allocations finish as they are placed."""
    server.soon(lambda: len(server.live(job["ID"])) == at_once, f"{at_once} at a time")
    while not is_placed(server, job):
        server.report(server.soon(lambda: server.live(job["ID"]), "the next turn"), "complete")


def try_seed(server, seed, seen, *, has_pools):
    rng = random.Random(seed)
    generate.cluster(rng, server, seed, has_pools=has_pools)
    server.run(job := generate.job(rng, seed))
    explanations = ask_why(server, job)
    print(f"seed {seed}: {job}", *(each for _, each in explanations), sep="\n")
    if is_placed(server, job) and job["Type"] != "system":
        assert {explanation.cause for _, explanation in explanations} == {"placed"}
    if is_placed(server, job):
        return
    statements, has_choice = Statements(server, job), scheduler_has_a_choice(job)
    seen["jobs that waited"] += 1
    # If it was only unlucky, the scheduler may try again and change the facts during the checks.
    was_unlucky = any(not each.findings and each.cause != "placed" for _, each in explanations)
    assert has_choice or not was_unlucky
    for group, explanation in [] if was_unlucky else explanations:
        seen["statements"] += statements.check(group, explanation)
        seen.update(finding.obstacle.check for finding in explanation.findings)
        seen.update(type(step).__name__ for step in explanation.steps)
    turns = take_advice(server, job, explanations, rng)
    if not has_choice:
        if turns:
            take_turns(server, job, turns[0][1].at_once)
        server.soon(lambda: is_placed(server, job), "the job to be placed")
        return
    for _ in range(MAX_ROUNDS):
        follow.act(server, steps.Evaluate(("default", job["ID"])))
        if is_placed(server, job):
            return
        if turns:
            server.report(server.live(job["ID"]), "complete")
            follow.act(server, steps.Evaluate(("default", job["ID"])))
        else:
            seen["asked again"] += 1
        explanations = ask_why(server, job)
        print(*(each for _, each in explanations), sep="\n")
        turns = take_advice(server, job, explanations, rng)
    raise AssertionError("the job was never placed")


@pytest.mark.timeout(0 if "ADVICE_SEEDS" in os.environ else 300)
@pytest.mark.parametrize(
    ("version", "seeds"),
    [
        extended("1.4.9", "100:115"),
        extended("1.7.7", "200:215"),
        ("1.11.3", "25"),
        extended("1.11.3", "25:50"),
    ],
)
def test_each_statement_is_true_and_the_advice_gets_the_job_placed(new_server, version, seeds):
    server, seen = new_server(version), Counter()
    for seed in range(*map(int, os.environ.get("ADVICE_SEEDS", seeds).split(":"))):
        try_seed(server, seed, seen, has_pools=version != "1.4.9")
        server.clear()
    print(f"Nomad {version}:", {str(key): count for key, count in seen.most_common()})
    assert seen["statements"] >= seen["jobs that waited"] > 0
