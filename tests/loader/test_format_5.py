"""States of format 5, as its first release wrote them."""

import json

import numpy as np
import pytest

import jax_dataloader as jdl
from tests.support import ROOT

DOCUMENTS = [{"a": np.int32([n] * (n % 5 + 1)), "b": [n] * (n % 3 + 1)} for n in range(300)]
DATASETS = {
    "fields": lambda data: data.repeat().pack_fields({"a": 12, "b": 8}),
    "tokens": lambda data: data.select_columns(input_ids="a").repeat().pack(12, 999),
    "passes": lambda data: data.select_columns("a").map(lambda row: {"n": row["a"][0]}).repeat(2),
}


def make(name):
    dataset = DATASETS[name](jdl.as_dataset(DOCUMENTS))
    return jdl.DataLoader(dataset, batch_size=2, shuffle=True, generator=7)


def following(loader):
    return [{name: array.tolist() for name, array in next(loader).items()} for _ in range(2)]


@pytest.mark.parametrize("name", DATASETS)
def test_a_state_goes_on(name):
    fixture = json.loads((ROOT / "tests/fixtures/state_format_5.json").read_text())[name]
    loader = make(name)
    loader.load_state_dict(fixture["state"])
    assert fixture["state"]["format"] == 5 and following(loader) == fixture["next"]
