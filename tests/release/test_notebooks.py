"""The examples in the manual's notebooks are tests, and so are the results that they show."""

import json
import re
import subprocess
import sys

import pytest
from fastcore.nbio import mk_cell, new_nb, read_nb, write_nb

from manual import outputs, site
from tests.support import ROOT

PAGES = set(ROOT.glob("nbs/**/*.ipynb"))


@pytest.mark.slow
def test_the_pages_run_and_give_the_results_that_they_show():
    command = [sys.executable, "-m", "manual.outputs", "--check"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert set(re.findall(r"^Ran (.*)", done.stdout, re.MULTILINE)) == set(map(str, PAGES))


def page_that_shows(path, source, text):
    cell = mk_cell(source)
    cell.outputs = [{"output_type": "stream", "name": "stdout", "text": [text]}]
    write_nb(new_nb([cell]), path)
    return read_nb(path)


@pytest.mark.parametrize(("comment", "stale"), [("", True), ("# differs from run to run", False)])
def test_a_stale_result_is_found(comment, stale, tmp_path):
    stored, fresh = (page_that_shows(tmp_path / "a.ipynb", f"f() {comment}", n) for n in "12")
    assert ({"-1", "+2"} <= set(outputs.differences(stored, fresh))) == stale


def test_dead_links_are_found(tmp_path):
    links = ["b.html#there", "b.html#gone", "#own", "c.html", "https://example.org/d.html"]
    (tmp_path / "a.html").write_text("".join(f'<a id="own" href="{link}">' for link in links))
    (tmp_path / "b.html").write_text('<h2 id="there">')
    found = [fault.split()[-1] for fault in site.dead_links(tmp_path.resolve())]
    assert found == ["b.html#gone", "c.html"]


def test_title_cells_hold_no_text_that_the_manual_would_drop():
    for notebook in PAGES:
        _, *rest = json.loads(notebook.read_text("utf-8"))["cells"][0]["source"]
        assert all(line.startswith((">", "\n")) for line in rest), notebook
