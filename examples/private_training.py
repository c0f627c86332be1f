"""DP-SGD on scikit-learn's digits: Poisson batches, per-example clipping, and noise on every step."""

import argparse
import secrets

import dp_accounting
import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits

import jax_dataloader as jdl

CLIP, DELTA = 1.0, 1e-5


def loss(weights: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    return -jax.nn.log_softmax(x @ weights)[y]


def clipped_sum(weights: jax.Array, batch: jdl.Batch) -> jax.Array:
    """The real rows' gradients, each of norm at most CLIP, summed."""
    grads = jax.vmap(jax.grad(loss), (None, 0, 0))(weights, batch.data, batch.label)
    norms = jnp.linalg.norm(grads, axis=(1, 2), keepdims=True)
    # `where`, not a product: a filler row's gradient may be NaN.
    return jnp.where(batch.mask[:, None, None], grads / jnp.maximum(1, norms / CLIP), 0).sum(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample-rate", type=float, default=0.05)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--noise", type=float, default=1.5, help="the noise multiplier")
    parser.add_argument("--seed", type=int, help="for tests only: a known seed voids the guarantee")
    args = parser.parse_args()

    digits = load_digits()
    train, test = jdl.random_split(
        (digits.data.astype(np.float32) / 16 - 0.3, digits.target), [0.8, 0.2]
    )
    sampler = jdl.PoissonBatchSampler(len(train), args.sample_rate, args.steps)
    loader = jdl.DataLoader(train, batch_sampler=sampler, pad_batches=64, generator=args.seed)
    noise = np.random.default_rng(secrets.randbits(128) if args.seed is None else args.seed)
    expected_size, compilations, empty = sampler.sample_rate * len(train), [], 0

    @jax.jit
    def train_step(weights: jax.Array, batch: jdl.Batch, normal: jax.Array) -> jax.Array:
        compilations.append(batch.data_shapes)  # runs only while tracing
        # Divide by the expected size: the actual one is private.
        return weights - (clipped_sum(weights, batch) + args.noise * CLIP * normal) / expected_size

    weights = jnp.zeros((64, 10))
    for batch in loader:  # an empty draw is a step too, and gets its noise
        weights = train_step(weights, batch, noise.standard_normal(weights.shape))
        empty += not batch.mask.any()

    correct = sum(
        int(((x @ weights).argmax(1) == y).sum()) for x, y in jdl.DataLoader(test, batch_size=128)
    )
    step = dp_accounting.PoissonSampledDpEvent(
        sampler.sample_rate, dp_accounting.GaussianDpEvent(args.noise)
    )
    epsilon = dp_accounting.pld.PLDAccountant().compose(step, sampler.steps).get_epsilon(DELTA)
    print(f"Held-out accuracy: {correct / len(test):.2%}")
    print(f"Compilations: {len(compilations)}")
    print(f"Empty batches: {empty} of {sampler.steps} (a diagnostic that epsilon does not cover)")
    print(f"Epsilon: {epsilon:.2f} at delta {DELTA}")


if __name__ == "__main__":
    main()
