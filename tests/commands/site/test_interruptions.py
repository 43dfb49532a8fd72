"""A round is interrupted at every step that writes to disk, and then rerun."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys

import pytest

from omop_topics.common.errors import UserError

# One interpreter forks a child for each step, which avoids repeating imports and compilation.
# A child kills itself just before the n-th file is renamed or table is stored.
KILL_AT_EVERY_STEP = """
import itertools, os, shutil, signal, sys
from pathlib import Path

import omop_topics
import omop_topics.analyses.topics.site.analysis
import omop_topics.commands.site.run
from omop_topics.site.cdm.extraction import pipeline

directory, input_path = map(Path, sys.argv[1:])
import omop_topics.lda.model


def run_in_child(copy, fatal_step=None):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    steps = itertools.count()

    def add_kill_point(function):
        def run_step(*arguments, **options):
            if next(steps) == fatal_step:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return run_step

    methods = {Path: "replace", pipeline.RowTransfer: "store_table", pipeline.PartitionedTables: "commit_datasets"}
    for owner, name in methods.items():
        setattr(owner, name, add_kill_point(getattr(owner, name)))
    omop_topics.site_run(copy / "north.toml", copy / input_path, copy / "outbox")
    os._exit(0)


for fatal_step in itertools.count():
    copy = shutil.copytree(directory, directory.parent / "killed" / str(fatal_step))
    if run_in_child(copy, fatal_step) != -signal.SIGKILL:
        break
"""


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs fork and SIGKILL")
@pytest.mark.parametrize(("round_number", "min_step_count"), [(1, 12), (2, 4)])
@pytest.mark.exhaustive
def test_site_run_killed_at_any_step_reruns_to_same_bytes(small_network, round_number, min_step_count):
    input_path = small_network.study
    if round_number == 2:
        small_network.run_site("north")
        small_network.run_site("south")
        input_path = small_network.run_coordinator()
    input_path = input_path.relative_to(small_network.directory)
    initial_directory = shutil.copytree(small_network.directory, small_network.directory.parent / "start")
    expected = small_network.run_site("north", small_network.directory / input_path)
    subprocess.run([sys.executable, "-c", KILL_AT_EVERY_STEP, initial_directory, input_path], check=True)

    *killed_copies, completed_copy = sorted(
        (initial_directory.parent / "killed").iterdir(), key=lambda path: int(path.name)
    )
    assert len(killed_copies) >= min_step_count
    assert (completed_copy / "outbox" / expected.name).read_bytes() == expected.read_bytes()
    for copy in killed_copies:
        assert not list(copy.glob("outbox/*.zip"))
        assert type(small_network)(copy).run_site("north", copy / input_path).read_bytes() == expected.read_bytes()


@pytest.mark.exhaustive
def test_site_run_full_disk_raises_and_reruns_to_same_bytes(small_network, monkeypatch):
    expected = small_network.run_site("north").read_bytes()
    for failing_write in itertools.count():
        shutil.rmtree(small_network.directory / "work")
        shutil.rmtree(small_network.inbox)
        write_indices = itertools.count()

        def fail_fsync(descriptor, write_indices=write_indices, failing_write=failing_write):
            if next(write_indices) == failing_write:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fail_fsync)
            try:
                small_network.run_site("north")
            except UserError as error:
                assert "disk is full" in str(error)
            else:
                break
        assert not list(small_network.inbox.glob("*"))
        assert small_network.run_site("north").read_bytes() == expected
    assert failing_write > 5
