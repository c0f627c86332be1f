"""Run by test_installs.py, in an environment that has the package and one extra."""

import importlib.util
import sys

import jax_dataloader as jdl

extra, *paths = sys.argv[1:]
assert "site-packages" in jdl.__file__
assert not any(map(importlib.util.find_spec, ("tensorflow", "torch", "pyarrow")))

for path in paths:
    if extra == "vision":
        crops = jdl.vision.ImageFolder(path).map(jdl.vision.RandomResizedCrop(16), field="image")
        batch = next(jdl.DataLoader(crops, batch_size=8, num_workers=2))
        print(batch["image"].shape, batch["label"].tolist())
    else:
        print(next(jdl.DataLoader(jdl.TFDSDataset(path, "train"), batch_size=8))["id"].tolist())
try:
    jdl.ParseExample() if extra == "vision" else jdl.vision.Decode()
except ModuleNotFoundError as error:
    print(error)
