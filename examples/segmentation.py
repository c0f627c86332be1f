"""Train a tiny segmenter on made-up shapes. It learns only if each mask moves with its image."""

import argparse
import io

import jax
import jax.numpy as jnp
import numpy as np
import optax
from PIL import Image, ImageDraw

import jax_dataloader as jdl

CLASSES = ["background", "disc", "square"]
Params = dict[str, jax.Array]


def encoded(image: Image.Image, kind: str) -> bytes:
    image.save(file := io.BytesIO(), kind)
    return file.getvalue()


def scene(rng: np.random.Generator) -> dict[str, bytes]:
    """A reddish disc and a bluish square, on noise."""
    image = Image.fromarray(rng.integers(60, 140, (72, 96, 3), np.uint8))
    mask = Image.new("L", image.size)
    for label, shape, colour in [(1, "ellipse", (200, 80, 80)), (2, "rectangle", (80, 80, 200))]:
        left, top, side = rng.integers((0, 0, 16), (64, 40, 32)).tolist()
        box = left, top, left + side, top + side
        getattr(ImageDraw.Draw(image), shape)(box, colour)
        getattr(ImageDraw.Draw(mask), shape)(box, label)
    return {"image": encoded(image, "JPEG"), "mask": encoded(mask, "PNG")}


def predict(params: Params, images: jax.Array) -> jax.Array:
    layout = "NHWC", "HWIO", "NHWC"
    x = images / 128 - 1
    x = jax.lax.conv_general_dilated(x, params["first"], (1, 1), "SAME", dimension_numbers=layout)
    return jax.nn.relu(x + params["bias"]) @ params["out"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    scenes = jdl.as_dataset([scene(rng) for _ in range(192)])
    crop = jdl.vision.RandomResizedCrop(48, scale=(0.3, 1), flip=True)
    pairs = scenes.map(jdl.vision.Together(crop, masks="mask"))

    shapes = {"first": (3, 3, 3, 8), "bias": (8,), "out": (8, len(CLASSES))}
    params = {name: jnp.asarray(rng.normal(0, 0.1, shape)) for name, shape in shapes.items()}
    optimizer = optax.adam(3e-2)
    state = optimizer.init(params)

    @jax.jit
    def train_step(params: Params, state: optax.OptState, batch: Params) -> tuple:
        def loss(params: Params) -> jax.Array:
            logits = predict(params, batch["image"])
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch["mask"]).mean()

        updates, state = optimizer.update(jax.grad(loss)(params), state)
        return optax.apply_updates(params, updates), state

    loader = jdl.DataLoader(pairs[:160], batch_size=16, shuffle=True, num_workers=2)
    for _ in range(args.epochs):
        for batch in loader:
            params, state = train_step(params, state, batch)

    held_out = next(jdl.DataLoader(pairs[160:], batch_size=32))
    guesses = predict(params, held_out["image"]).argmax(-1)
    for label, name in enumerate(CLASSES):
        guessed = guesses == label
        true = held_out["mask"] == label
        print(
            f"Intersection over union, {name}: {(guessed & true).sum() / (guessed | true).sum():.3f}"
        )


if __name__ == "__main__":
    main()
