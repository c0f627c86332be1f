"""RLDS episodes, as TFDS writes them."""

import numpy as np
import pytest

import jax_dataloader as jdl
from tests.files.prepared import prepare, tfds
from tests.support import assert_same_tree, whole


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    empty = tfds.features.FeaturesDict({})
    steps = tfds.features.Dataset({"reward": np.float32, "info": empty})
    rows = [
        {"episode_metadata": {}, "steps": [{"reward": i + j, "info": {}} for j in range(2)]}
        for i in range(3)
    ]
    features = {"episode_metadata": empty, "steps": steps}
    return prepare(tmp_path_factory.mktemp("rlds"), features, {"train": rows}, shards=1).data_dir


def test_an_empty_dict_of_features_gives_an_empty_dict(folder, backend):
    rewards = np.float32([[0, 1], [1, 2], [2, 3]])
    episodes = jdl.TFDSDataset(folder, "train")
    expected = {"episode_metadata": {}, "steps": {"info": {}, "reward": rewards}}
    assert_same_tree(whole(episodes, backend, collate_fn=jdl.PadCollate()), expected)
    assert_same_tree(episodes[1], expected | {"steps": {"info": {}, "reward": rewards[1]}})


def test_columns_may_name_an_empty_dict(folder):
    episodes = jdl.TFDSDataset(folder, "train", columns=["episode_metadata", "steps.reward"])
    assert_same_tree(episodes[0], {"episode_metadata": {}, "steps": {"reward": np.float32([0, 1])}})
    with pytest.raises(ValueError, match="all empty dicts"):
        jdl.TFDSDataset(folder, "train", columns=["episode_metadata"])
