"""Train a small JAX classifier on scikit-learn's digits, on the backend of your choice."""

import argparse
import sys

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits
from tqdm import trange

import jax_dataloader as jdl

Params = dict[str, jax.Array]


@jdl.on_batch
def normalize(batch: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    images, labels = batch
    return images.reshape(len(images), -1).astype(np.float32) / 16, labels


def predict(params: Params, x: jax.Array) -> jax.Array:
    return jax.nn.relu(x @ params["hidden"]) @ params["out"]


@jax.jit
def train_step(params: Params, x: jax.Array, y: jax.Array) -> Params:
    def loss(params: Params) -> jax.Array:
        return -jax.nn.log_softmax(predict(params, x))[jnp.arange(len(y)), y].mean()

    return jax.tree.map(lambda p, g: p - 0.3 * g, params, jax.grad(loss)(params))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="jax", choices=["jax", "pytorch", "tensorflow"])
    parser.add_argument("--epochs", type=int, default=30)
    args = parser.parse_args()

    digits = load_digits()
    train, test = jdl.random_split((digits.images, digits.target), [0.8, 0.2])
    batches = jdl.DataLoader(train, args.backend, batch_size=32, shuffle=True, collate_fn=normalize)
    held_out = jdl.DataLoader(test, args.backend, batch_size=128, collate_fn=normalize)

    first, second = jax.random.split(jax.random.key(0))
    params = {
        "hidden": jax.random.normal(first, (64, 128)) / 8,
        "out": jax.random.normal(second, (128, 10)) / 11,
    }
    for _ in trange(args.epochs, desc="Training", unit="epoch"):
        for x, y in batches:
            params = train_step(params, x, y)

    accuracy = sum(int((predict(params, x).argmax(1) == y).sum()) for x, y in held_out) / len(test)
    print(f"Held-out accuracy: {accuracy:.2%}")
    if accuracy < 0.95:
        sys.exit("That is below 95%.")


if __name__ == "__main__":
    main()
