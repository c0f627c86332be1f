"""The tables of the migration page, run on both sides."""

import io
import json
import re
import tarfile
from itertools import islice

import grain
import numpy as np
import pytest
import tensorflow as tf
import torch

import jax_dataloader as jdl
from tests.streams.split_stream import SplitStream
from tests.support import ROOT

pytestmark = pytest.mark.slow

CELLS = json.loads((ROOT / "nbs/migrating.ipynb").read_text("utf-8"))["cells"]
TEXT = "\n".join("".join(cell["source"]) for cell in CELLS)
OTHER_ORDER = re.compile("shuffle|shard|[Ss]ampler|Mixed|noise")


def rows_of_tables():
    for section in TEXT.split("\n## From ")[1:]:
        theirs = None
        for left, right in re.findall(r"^\| (.*) \| `(.*)` \|$", section, re.M):
            theirs = left.strip("`") if left.startswith("`") else theirs  # "the same"
            yield pytest.param(section.split()[0].strip(","), theirs, right, id=right)


ROWS = list(rows_of_tables())


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    folder, tars = tmp_path_factory.mktemp("lines"), tmp_path_factory.mktemp("tars")
    for i in range(40):
        (folder / f"{i}.jsonl").write_text(f"{i}\n")
        with tarfile.open(tars / f"{i}.tar", "w") as archive:
            member = tarfile.TarInfo(f"{i}.cls")
            member.size = 1
            archive.addfile(member, io.BytesIO(b"7"))
    data, documents = np.arange(40), [[1] * (1 + i % 2 * 5) for i in range(40)]
    shared = {
        **{"jdl": jdl, "tf": tf, "grain": grain, "data": data, "stack": np.stack},
        "double": lambda x: 2 * x,
        "keep": lambda x: x % 3 == 0,
        "add_noise": lambda x, rng: x + rng.normal(),
    }
    spec = tf.TensorSpec([None], tf.int64)
    by_section = {
        "torch": {
            **vars(torch.utils.data),
            "ds": list(data),
            "weights": np.ones(40),
            "batches": list(data.reshape(10, 4)),
            "split_stream": SplitStream(),
        },
        "tf.data": {
            "ds": tf.data.Dataset.range(40),
            "other": tf.data.Dataset.range(40, 80),
            "ragged": tf.data.Dataset.from_generator(lambda: documents, output_signature=spec),
            "documents": documents,
            "lengths": jdl.sequence_lengths(documents),
            "prefetch_to_device": tf.data.experimental.prefetch_to_device,
        },
        "Grain": {"ds": grain.MapDataset.source(data)},
        "WebDataset": {
            **{"folder": folder, "other": folder, "tars": tars},
            "decode": lambda sample: int(sample["cls"]),
        },
    }
    return {section: {**shared, **own} for section, own in by_section.items()}


def test_every_row_of_the_tables_is_found():
    assert len(ROWS) == TEXT.count("|\n") - 2 * TEXT.count("|---|---|") > 20


@pytest.mark.parametrize(("section", "theirs", "ours"), ROWS)
def test_a_row(section, theirs, ours, names):
    with eval(f"jdl.DataLoader({ours})", names[section]) as loader:
        found = [np.asarray(batch) for batch in islice(loader, 3)]
    assert [len(batch) for batch in found] in ([4] * 3, [8] * 3)
    if theirs is None:
        return
    if section == "torch":
        start = ", multiprocessing_context='spawn'" * ("num_workers" in theirs)
        theirs = f"DataLoader({theirs}{start})"
    expected = [np.asarray(batch) for batch in islice(eval(theirs, names[section]), 3)]
    assert [(len(b), b.ndim) for b in found] == [(len(b), b.ndim) for b in expected]
    if not OTHER_ORDER.search(ours):
        assert [b.tolist() for b in found] == [b.tolist() for b in expected]
