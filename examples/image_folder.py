"""Train on a folder of JPEGs with one subfolder for each class, decoding and augmenting in workers."""

import argparse
import sys
import tempfile
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_image

import jax_dataloader as jdl

SIZE, MARGIN = 32, 8
Params = dict[str, jax.Array]


class ImageFolder(jdl.Dataset):
    """Every file that isn't hidden is a row, so one that is no image gets listed rather than overlooked."""

    def __init__(self, root: Path, augment: bool) -> None:
        found = (path.relative_to(root) for path in sorted(root.rglob("*")) if path.is_file())
        self.files = [
            path
            for path in found
            if not any(part.startswith((".", "__MACOSX")) for part in path.parts)
        ]
        self.classes = sorted({path.parts[0] for path in self.files if len(path.parts) > 1})
        self.root, self.augment = root, augment

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, row: int) -> tuple[np.ndarray, int]:
        path = self.files[row]
        if len(path.parts) == 1:
            raise ValueError("It is not in a class's subfolder.")
        with Image.open(self.root / path) as image:
            upright = ImageOps.exif_transpose(image).convert("RGB")
        pixels = np.asarray(ImageOps.fit(upright, (SIZE + MARGIN, SIZE + MARGIN)))
        top, left, flip = (
            jdl.get_rng().integers([MARGIN + 1, MARGIN + 1, 2])
            if self.augment
            else (MARGIN // 2, MARGIN // 2, 0)
        )
        crop = pixels[top : top + SIZE, left : left + SIZE]
        return crop[:, ::-1] if flip else crop, self.classes.index(path.parts[0])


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
    x = images / 127.5 - 1
    for name in ("first", "second"):
        x = jax.nn.relu(
            jax.lax.conv_general_dilated(
                x, params[name], (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
            )
        )
    return x.mean((1, 2)) @ params["out"]


def train(root: Path, epochs: int, workers: int) -> None:
    augmented, plain = ImageFolder(root, augment=True), ImageFolder(root, augment=False)
    if len(plain.classes) < 2 or len(plain) < 5:
        sys.exit(
            f"{root} must have two or more subfolders, one for each class, and at least five "
            "images."
        )
    options = {"batch_size": 32, "num_workers": workers, "on_error": "skip", "pad_batches": True}
    train_rows, test_rows = jdl.random_split(augmented, [0.8, 0.2])
    test_rows = jdl.Subset(plain, test_rows.indices)

    rng, optimizer = np.random.default_rng(0), optax.adam(1e-2)
    shapes = {"first": (3, 3, 3, 16), "second": (3, 3, 16, 32), "out": (32, len(plain.classes))}
    params = {name: jnp.asarray(rng.normal(0, 0.1, shape)) for name, shape in shapes.items()}
    state = optimizer.init(params)

    @jax.jit
    def train_step(
        params: Params, state: optax.OptState, batch: jdl.Batch
    ) -> tuple[Params, optax.OptState]:
        def loss(params: Params) -> jax.Array:
            losses = optax.softmax_cross_entropy_with_integer_labels(
                predict(params, batch.data), batch.label
            )
            return losses.mean(where=batch.mask)

        updates, state = optimizer.update(jax.grad(loss)(params), state)
        return optax.apply_updates(params, updates), state

    with (
        warnings.catch_warnings(record=True) as reasons,
        jdl.DataLoader(train_rows, shuffle=True, **options) as batches,
        jdl.DataLoader(test_rows, **options) as held_out,
    ):
        for _ in range(epochs):
            for batch in batches:
                params, state = train_step(params, state, batch)
        hits = [
            hit
            for b in held_out
            for hit in np.asarray(predict(params, b.data).argmax(1) == b.label)[b.mask]
        ]

    for rows, loader in ((train_rows, batches), (test_rows, held_out)):
        for row in loader.skipped:
            print(f"Unreadable: {plain.files[rows.indices[row]]}")
    for reason in reasons:
        print(reason.message, file=sys.stderr)
    if not hits:
        sys.exit("No held-out image could be read.")
    print(f"Held-out accuracy: {np.mean(hits):.2%} on {len(hits)} images of {plain.classes}")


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
