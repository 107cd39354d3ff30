"""Writers that share a folder, on machines whose locks do not hold each other off."""

import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from feedline import files


@pytest.mark.parametrize("first_to_end", [0, 1])
@pytest.mark.parametrize("inner", ["", "inner"], ids=["file", "folder"])
def test_two_writers_leave_one_whole_result(inner, first_to_end):
    path, writers, partials = Path("result"), [ExitStack(), ExitStack()], []
    for number, writer in enumerate(writers):
        partials.append(writer.enter_context(files.atomic(path)) / inner)
        partials[-1].parent.mkdir(exist_ok=True)
        partials[-1].write_text(f"start {number}, ")
    for number in first_to_end, 1 - first_to_end:
        with writers[number], open(partials[number], "r+") as file:
            file.seek(0, os.SEEK_END)
            file.write(f"end {number}")
        assert (path / inner).read_text() in ("start 0, end 0", "start 1, end 1")
    assert os.listdir() == ["result"]


def test_leftovers_go_once_their_writer_is_known_to_be_dead_or_needless():
    (ended := subprocess.Popen(["true"])).wait()
    dead, far = (Path(f".{host}@{ended.pid}@0a.last.pt.partial") for host in (files.HOST, "far.b"))
    another_files = Path(f".far@{ended.pid}@0a.my.last.pt.partial")
    for leftover in dead, far, another_files, Path(".last.pt.partial"):
        leftover.touch()
    with files.atomic(Path("last.pt")) as partial:
        assert set(Path().iterdir()) == {far, another_files}
        partial.touch()
    assert set(Path().iterdir()) == {Path("last.pt"), another_files}


def test_a_failure_is_raised_and_keeps_the_earlier_file():
    files.write_atomically(path := Path("last.pt"), b"earlier")
    with pytest.raises(FileNotFoundError), files.atomic(path) as partial:
        partial.touch()
        partial.unlink()
    assert path.read_bytes() == b"earlier" and os.listdir() == ["last.pt"]
