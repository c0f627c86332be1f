"""Train a tiny policy from a LeRobot folder: from a camera's picture to the next actions."""

import argparse
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_dataloader as jdl

if __package__:
    from examples.robot_folder import write_reaching
else:
    from robot_folder import write_reaching  # type: ignore[no-redef]

SIZE, CHUNK = 12, 4  # a picture's side, and the number of actions that are predicted
Params = dict[str, jax.Array]


def train(root: Path, camera: str, epochs: int) -> None:
    steps = jdl.LeRobotDataset(
        root,
        columns=[camera, "action", "episode_index"],
        offsets={"action": range(CHUNK)},
        crop=jdl.vision.Resize((SIZE, SIZE)),
    )
    train_steps, test_steps = jdl.random_split(steps, [0.8, 0.2], by="episode_index")
    mean = steps.stats["action"]["mean"]
    std = steps.stats["action"]["std"] + 1e-6

    def loss(params: Params, batch: Params) -> jax.Array:
        pixels = batch[camera].reshape(len(batch[camera]), -1) / 255
        hidden = jnp.tanh((pixels - pixels.mean(1, keepdims=True)) @ params["first"])
        actions = (batch["action"] - mean) / std
        errors = ((hidden @ params["out"]).reshape(actions.shape) - actions) ** 2
        return errors.mean(-1).mean(where=~batch["action_is_pad"])

    rng = np.random.default_rng(0)
    shapes = {"first": (SIZE * SIZE * 3, 64), "out": (64, CHUNK * len(mean))}
    params = {name: jnp.asarray(rng.normal(0, 0.02, shape)) for name, shape in shapes.items()}
    optimizer = optax.adam(3e-3)
    state = optimizer.init(params)

    @jax.jit
    def train_step(params: Params, state: optax.OptState, batch: Params) -> tuple:
        updates, state = optimizer.update(jax.grad(loss)(params, batch), state)
        return optax.apply_updates(params, updates), state

    held_out = next(jdl.DataLoader(test_steps, batch_size=256, shuffle=True))
    print(f"Held-out error before: {loss(params, held_out):.3f}")
    loader = jdl.DataLoader(train_steps, batch_size=32, shuffle=True, drop_last=True, num_workers=2)
    for _ in range(epochs):
        for batch in loader:
            params, state = train_step(params, state, batch)
    print(f"Held-out error after: {loss(params, held_out):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="default: a square that drifts")
    parser.add_argument("--camera", default="observation.images.top")
    parser.add_argument("--epochs", type=int, default=4)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        train(args.folder or write_reaching(scratch, episodes=60), args.camera, args.epochs)


if __name__ == "__main__":
    main()
