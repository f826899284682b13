"""Reading a log that Nomad rotates, held against a model of its endpoint."""

import random
from queue import SimpleQueue

import pytest

from nomad_gpu.api.run_models import LogFrame
from nomad_gpu.api.runs import RunClient
from nomad_gpu.cluster.run import logs
from nomad_gpu.cluster.run.logs import LogCopier, LogReader, MarkFilter
from nomad_gpu.errors import Error

FRAME, KEPT_FILES = 8, 3


class Node:
    """Files have unequal sizes, as Nomad ends them at a line's end. See client/fs_endpoint.go."""

    def __init__(self, rng):
        self.rng, self.files, self.written = rng, {0: b""}, b""

    def write(self, count):
        for _ in range(count):
            if len(self.files[last := max(self.files)]) >= self.rng.randint(30, 40):
                self.files[last := last + 1] = b""
                self.files.pop(last - KEPT_FILES, None)
            line = b"%05d\n" % (len(self.written) // 6)
            self.files[last] += line
            self.written += line

    def frames_from(self, offset):
        for number, content in list(self.files.items()):
            for start in range(offset, len(content), FRAME):
                data = content[start : start + FRAME]
                yield LogFrame(f"alloc/logs/main.stdout.{number}", start + len(data), data)
            offset = max(offset - len(content), 0)


def reader_of(frames_from):
    """The reader, and what it delivers, in one piece for each gap and one more."""
    pieces = [bytearray()]

    def deliver(data):
        pieces[-1] += data

    return LogReader(frames_from, deliver, lambda: pieces.append(bytearray())), pieces


@pytest.mark.parametrize("seed", range(20))
def test_a_reader_that_keeps_up_gets_each_byte_once_though_files_go_and_reads_break(seed):
    node = Node(rng := random.Random(seed))

    def breaking(offset):
        for frame in node.frames_from(offset):
            if rng.random() < 0.1:
                raise Error("the connection was closed")
            yield frame

    reader, pieces = reader_of(breaking)
    for _ in range(100):
        node.write(rng.randint(0, 10))
        while True:
            try:
                if not reader.read():
                    break
            except Error:
                continue
    assert pieces == [node.written]


@pytest.mark.parametrize("seed", range(20))
def test_each_gap_is_reported_and_reading_goes_on_from_the_oldest_file(seed):
    node = Node(rng := random.Random(seed))
    reader, pieces = reader_of(node.frames_from)
    for _ in range(50):
        gaps = len(pieces)
        node.write(rng.randint(0, 30))
        reader.read()
        assert len(pieces) == gaps or pieces[gaps:] == [b"".join(node.files.values())]
    assert len(pieces) > 1
    assert node.written.startswith(pieces[0])
    assert node.written.endswith(pieces[-1])
    assert all(piece in node.written for piece in pieces)


def test_an_answer_that_ends_before_it_began_is_not_taken_for_the_logs_end():
    (node := Node(random.Random(0))).write(2)
    reader, _ = reader_of(node.frames_from)
    assert reader.read()
    node.files = {}
    with pytest.raises(Error):
        reader.read()


def test_the_mark_is_taken_out_wherever_it_is_split_and_nothing_else_is():
    output = b"\x1b[1m50%\x1b_i\x1b"
    stream = output + b"\x1b_id\x1b\\\n"
    for cut in range(len(stream)):
        marks = MarkFilter("id")
        assert marks.passing(stream[:cut]) + marks.passing(stream[cut:]) + marks.held == output


def test_a_log_that_cannot_be_read_is_reported_once_while_the_task_runs(monkeypatch, tmp_path):
    monkeypatch.setattr(logs, "_QUIET_SECONDS", 0)
    nomad, said = RunClient({"NOMAD_ADDR": f"unix://{tmp_path}/none"}, "default"), SimpleQueue()
    copier = LogCopier(nomad, "id", "stdout", said.put, on_end=said.put)
    assert said.get(timeout=10).startswith("cannot read stdout (")
    copier.finish(patience=0)
    assert said.get(timeout=10).startswith("the end of stdout may be lost")
    assert said.get(timeout=10) is None
