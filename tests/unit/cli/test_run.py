"""The options of `nomad-gpu run`."""

import argparse
import signal

import pytest

from nomad_gpu.cli import run
from nomad_gpu.cli.main import main
from nomad_gpu.errors import Error


def request(*words):
    run.configure(parser := argparse.ArgumentParser())
    return run.request_of(parser.parse_args(words))


@pytest.mark.parametrize(
    ("size", "gib"), [("10GiB", 10), ("10g", 10), ("10 GB", 10), ("1.5Gi", 2), ("1025MiB", 2)]
)
def test_sizes(size, gib):
    assert request("--gpu-memory", size, "true").gib == gib


def test_options_end_at_the_command():
    words = ("python", "--gpus", "2", "--", "--help")
    for asked in (request(*words), request("--", *words)):
        assert (asked.command, asked.gpus) == (words, 1)


def test_a_container_gets_nothing_of_the_callers():
    asked = request("--image", "any", "true")
    assert (asked.user, asked.directory, asked.env) == ("", "", {})


def test_a_directory_that_has_been_deleted_is_named(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    with pytest.raises(Error, match="the current directory has been deleted"):
        request("true")


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_a_closed_stream_is_refused_before_anything_runs(monkeypatch, stream):
    monkeypatch.setattr(f"sys.{stream}", None)  # as Python sets it
    with pytest.raises(Error, match="is closed"):
        run.run(argparse.Namespace())


def test_a_name_never_replaces_another_job():
    first, second = (request("--name", "train", "true").job_id for _ in range(2))
    assert (first[:6], first != second) == ("train-", True)


@pytest.mark.parametrize(
    ("words", "error"),
    [
        (["--"], "no command"),
        (["--nonesuch", "true"], "unrecognized"),
        (["--gpus", "0", "true"], "no whole number"),
        (["--gpus", "1", "--gpu-memory", "1GiB", "true"], "not allowed with"),
        (["--pty", "--detach", "true"], "not allowed with"),
        (["--gpu-memory", "10", "true"], "a correct example: 10GiB"),
        (["--time", "4", "true"], "a correct example: 4h"),
        (["--name", "../x", "true"], "no name"),
        (["--image", "", "true"], "--image is empty"),
        (["--env", "NONESUCH", "true"], "not set here"),
        (["--env", "CUDA_VISIBLE_DEVICES=0", "true"], "the command's own GPUs"),
        (["--env", "NOMAD_TASK_DIR=/tmp", "true"], "set on the node, by Nomad"),
        (["echo", "e\u0301"], "Nomad would change"),
        (["echo", "\udcff"], "Nomad would change"),
        (["echo", "x" * 2**19], "over 512 KiB"),
    ],
)
def test_bad_input_has_the_status_of_a_command_that_never_ran(
    words, error, capsys, monkeypatch, tmp_path
):
    monkeypatch.setenv("NOMAD_ADDR", f"unix://{tmp_path}/none")
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    try:
        status = main(["run", *words])
    except SystemExit as leaving:
        status = leaving.code
    assert (status, error in capsys.readouterr().err) == (125, True)
