"""Which counts are kept, and when."""

import json
import signal
import subprocess
import sys

import pytest

import jax_dataloader as jdl
from tests.support import ROOT, eventually

SETTINGS = {"rows": 0}
opened = []


def numbers(path):
    opened.append(path)
    return range(SETTINGS["rows"])


def test_counts_from_read_are_kept_only_in_a_named_index(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (path := tmp_path / "a.dat").write_text("x")
    for rows in (2, 3):
        SETTINGS["rows"] = rows
        assert list(jdl.FileDataset(path, read=numbers)) == list(range(rows))
    assert not (tmp_path / "cache").exists()
    opened.clear()
    for _ in range(2):
        assert len(jdl.FileDataset(path, read=numbers, index=tmp_path / "index.json")) == 3
    assert opened == [str(path)]


SCRIPT = """
import sys, time, jax_dataloader as jdl
from jax_dataloader._storage import index

index.threads_for = lambda files: 2

def read(path):
    print(path[-1], end="", flush=True)
    if path.endswith("b") and sys.argv[2] == "hang":
        time.sleep(60)
    return [1]

jdl.FileDataset(f"{sys.argv[1]}/data", read=read, index=f"{sys.argv[1]}/index.json")
"""


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_process_that_is_ended_keeps_the_files_that_were_counted(tmp_path, how):
    (tmp_path / "data").mkdir()
    for name in "abc":
        (tmp_path / "data" / name).write_text(name)
    index = tmp_path / "index.json"

    def kept():
        return len(json.loads(index.read_text())["jax_dataloader index"]) if index.exists() else 0

    command = [sys.executable, "-c", SCRIPT, tmp_path]
    with subprocess.Popen([*command, "hang"], cwd=ROOT, stdout=subprocess.DEVNULL) as counting:
        try:
            eventually(lambda: kept() == 2, 25)
        finally:
            counting.send_signal(how)
    assert counting.returncode == -how
    assert subprocess.check_output([*command, "go"], cwd=ROOT, timeout=60) == b"b"
