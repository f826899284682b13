"""The requests of `run`, against a server that answers as Nomad does on a bad day."""

import json

import msgspec
import pytest

from nomad_gpu.api import rights
from nomad_gpu.api.acl import AclPolicy
from nomad_gpu.api.nomad import RefusedError
from nomad_gpu.api.runs import RunClient
from nomad_gpu.cluster.run import submit, watchdog
from nomad_gpu.errors import Error

JOB = {"ID": "job"}
FOUND, NOT_FOUND = (200, {}, json.dumps(JOB).encode()), (404, {}, b"job not found")
DENIED, TAKEN = (403, {}, b"Permission denied"), (500, {}, b"job already exists")
HANG_UP = b""


def client(serve, *answers):
    remaining = iter(answers)
    server = serve(lambda _: next(remaining))
    return RunClient({"NOMAD_ADDR": server.url}, "team"), server


@pytest.mark.parametrize(
    ("answers", "methods"),
    [
        ([HANG_UP, FOUND], "POST GET"),
        ([HANG_UP, NOT_FOUND, FOUND], "POST GET POST"),
        ([HANG_UP, DENIED, DENIED, DENIED, TAKEN, FOUND], "POST GET POST GET POST GET"),
    ],
)
def test_a_job_is_sent_until_it_is_known_to_have_arrived(serve, monkeypatch, answers, methods):
    monkeypatch.setattr(submit.time, "sleep", lambda _: None)
    nomad, server = client(serve, *answers)
    submit.submit(nomad, JOB)
    assert [method for method, _, _ in server.requests] == methods.split()


def test_a_stop_outlasts_a_starting_servers_denials_and_a_job_that_comes_late(serve, monkeypatch):
    monkeypatch.setattr(watchdog.time, "sleep", lambda _: None)
    nomad, server = client(serve, DENIED, NOT_FOUND, FOUND, DENIED, FOUND, FOUND)
    watchdog.stop_job(nomad, "job", may_be_on_its_way=True)
    assert [method for method, _, _ in server.requests][3:] == ["DELETE", "GET", "DELETE"]


def test_a_refusal_has_nomads_own_words_on_one_line(serve):
    nomad, _ = client(serve, (500, {}, b"1 error:\n\t* no \x1b[2Jroom"), NOT_FOUND)
    with pytest.raises(RefusedError, match=r"1 error: \* no \\x1b\[2Jroom$"):
        submit.submit(nomad, JOB)


def test_a_log_that_breaks_off_gives_its_whole_frames_and_then_an_error(serve):
    nomad, _ = client(serve, (200, {}, b'{}{"Data":"aGk=","File":"main.stdout.0"}no path to node'))
    frames = nomad.log("id", "main", "stdout", 0)
    assert next(frames).data == b"hi"
    with pytest.raises(Error, match="broke off"):
        next(frames)


@pytest.mark.parametrize(
    ("namespace", "expected"),
    [("team", {"a", "b"}), ("test", {"c"}), ("other", {"d"}), ("secret", set())],
)
def test_only_the_closest_pattern_gives_capabilities(namespace, expected):
    rules = [("*", "d"), ("te*", "c"), ("team*", "e"), ("team", "a"), ("team", "b")]
    rules += [("secret", "a"), ("secret", "deny")]
    documents = [
        {"Name": "any", "RulesJSON": {"Namespaces": [{"Name": name, "Capabilities": [right]}]}}
        for name, right in rules
    ]
    assert rights.capabilities(msgspec.convert(documents, list[AclPolicy]), namespace) == expected
