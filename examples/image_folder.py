"""Train on a folder of JPEGs with one subfolder for each class, decoding and augmenting in workers."""

import argparse
import os
import sys
import tempfile
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from PIL import Image
from sklearn.datasets import load_sample_image

import jax_dataloader as jdl

SIZE = 32
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
Params = dict[str, jax.Array]


def cut_sample_folder(root: Path) -> None:
    """Tiles of two photographs, and one broken file."""
    for name in ("china", "flower"):
        photo = load_sample_image(f"{name}.jpg")
        (root / name).mkdir()
        for top in range(0, 360, 40):
            for left in range(0, 580, 40):
                Image.fromarray(photo[top : top + 64, left : left + 64]).save(
                    root / name / f"{top}-{left}.jpg"
                )
    (root / "china" / "broken.jpg").write_bytes(b"not a picture")


def predict(params: Params, images: jax.Array) -> jax.Array:
    x = (images / 255 - MEAN) / STD  # on the device, which gets the images as uint8
    for name in ("first", "second"):
        x = jax.nn.relu(
            jax.lax.conv_general_dilated(
                x, params[name], (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
            )
        )
    return x.mean((1, 2)) @ params["out"]


def train(root: Path, epochs: int, workers: int) -> None:
    photos = jdl.vision.ImageFolder(root)
    if len(photos.classes) < 2 or len(photos) < 5:
        sys.exit(
            f"{root} must have two or more subfolders, one for each class, and at least five "
            "images."
        )
    options = {"batch_size": 32, "num_workers": workers, "on_error": "skip", "pad_batches": True}
    train_rows, test_rows = jdl.random_split(photos, [0.8, 0.2])
    augmented = train_rows.map(jdl.vision.RandomResizedCrop(SIZE, flip=True), field="image")
    centered = test_rows.map(jdl.vision.CenterCrop(SIZE, resize=SIZE * 8 // 7), field="image")

    rng, optimizer = np.random.default_rng(0), optax.adam(1e-2)
    shapes = {"first": (3, 3, 3, 16), "second": (3, 3, 16, 32), "out": (32, len(photos.classes))}
    params = {name: jnp.asarray(rng.normal(0, 0.1, shape)) for name, shape in shapes.items()}
    state = optimizer.init(params)

    @jax.jit
    def train_step(
        params: Params, state: optax.OptState, batch: jdl.Batch
    ) -> tuple[Params, optax.OptState]:
        def loss(params: Params) -> jax.Array:
            losses = optax.softmax_cross_entropy_with_integer_labels(
                predict(params, batch.data["image"]), batch.data["label"]
            )
            return losses.mean(where=batch.mask)

        updates, state = optimizer.update(jax.grad(loss)(params), state)
        return optax.apply_updates(params, updates), state

    with (
        warnings.catch_warnings(record=True) as reasons,
        jdl.DataLoader(augmented, shuffle=True, **options) as batches,
        jdl.DataLoader(centered, **options) as held_out,
    ):
        for _ in range(epochs):
            for batch in batches:
                params, state = train_step(params, state, batch)
        hits = []
        for batch in held_out:  # the mask leaves out the filler, so each image counts once
            right = predict(params, batch.data["image"]).argmax(1) == batch.data["label"]
            hits += np.asarray(right)[batch.mask].tolist()

    for rows, loader in ((train_rows, batches), (test_rows, held_out)):
        for row in loader.skipped:
            print(f"Unreadable: {os.path.relpath(photos.files[rows.indices[row]], root)}")
    for reason in reasons:
        print(reason.message, file=sys.stderr)
    if not hits:
        sys.exit("No held-out image could be read.")
    print(f"Held-out accuracy: {np.mean(hits):.2%} on {len(hits)} images of {photos.classes}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", nargs="?", type=Path, help="default: tiles of scikit-learn's sample photographs"
    )
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if args.folder is None:
            cut_sample_folder(Path(scratch))
        train(args.folder or Path(scratch), args.epochs, args.workers)


if __name__ == "__main__":
    main()
