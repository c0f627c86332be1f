"""Data-parallel training whose model and loader share one Orbax checkpoint. Run it again to resume.

With no --coordinator it starts two local processes. On a cluster, run it on each host with the same
--coordinator, --processes and shared directory, and that host's --process-id.
"""

import argparse
import hashlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import NamedSharding, PartitionSpec
from sklearn.datasets import load_digits

import jax_dataloader as jdl

GLOBAL_BATCH = 128


@jax.jit
def train_step(weights: jax.Array, batch: jdl.Batch) -> tuple[jax.Array, jax.Array]:
    def loss(weights: jax.Array) -> jax.Array:
        losses = -(jax.nn.log_softmax(batch.data @ weights) * jax.nn.one_hot(batch.label, 10)).sum(
            1
        )
        return jnp.mean(losses, where=batch.mask)

    value, grads = jax.value_and_grad(loss)(weights)
    return weights - 0.5 * grads, value


def train(args: argparse.Namespace) -> None:
    local = args.coordinator.startswith("127.0.0.1:")
    jax.distributed.initialize(
        args.coordinator,
        args.processes,
        args.process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=args.coordinator if local else None,
    )
    say = print if jax.process_index() == 0 else lambda *_, **__: None
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "data")
    digits = load_digits()
    loader = jdl.DataLoader(
        (digits.data / 16, digits.target),
        batch_size=GLOBAL_BATCH // args.processes,
        shuffle=True,
        pad_batches=True,
        device=NamedSharding(mesh, PartitionSpec("data")),
    )
    weights = jax.make_array_from_process_local_data(
        NamedSharding(mesh, PartitionSpec()), np.zeros((64, 10), np.float32)
    )

    options = ocp.CheckpointManagerOptions(
        max_to_keep=2, enable_async_checkpointing=False, cleanup_tmp_directories=True
    )
    with ocp.CheckpointManager(args.directory.resolve(), options=options) as checkpoints:
        if step := checkpoints.latest_step() or 0:
            parts = ocp.args.Composite(
                model=ocp.args.StandardRestore({"weights": weights}), loader=ocp.args.JsonRestore()
            )
            restored = checkpoints.restore(step, args=parts)
            weights = restored.model["weights"]
            loader.load_state_dict(restored.loader)
            say(f"Resumed after step {step}", flush=True)
        while loader.epoch < args.epochs:
            for batch in loader:
                weights, loss = jax.block_until_ready(train_step(weights, batch))
                step += 1
                if step % args.save_every == 0:
                    model, position = (
                        ocp.args.StandardSave({"weights": weights}),
                        ocp.args.JsonSave(loader.state_dict()),
                    )
                    checkpoints.save(step, args=ocp.args.Composite(model=model, loader=position))
                    say(f"Saved step {step}, loss {float(loss):.4f}", flush=True)
    say(
        f"Finished {step} steps; weights "
        f"{hashlib.sha256(np.asarray(weights).tobytes()).hexdigest()[:16]}"
    )


def launch(processes: int) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, *sys.argv, "--coordinator", address, "--process-id"]
    hosts = [
        subprocess.Popen([*command, str(i)], env={**os.environ, "JAX_PLATFORMS": "cpu"})
        for i in range(processes)
    ]
    try:
        for _ in hosts:
            if os.wait()[1]:
                sys.exit("A process failed. Run this again to resume from the last checkpoint.")
    finally:
        for host in hosts:
            host.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", nargs="?", type=Path, default=Path("checkpoints"))
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--save-every", type=int, default=4)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--coordinator", help="host:port of process 0")
    parser.add_argument("--process-id", type=int)
    args = parser.parse_args()
    if GLOBAL_BATCH % args.processes:
        parser.error(f"--processes must divide the global batch of {GLOBAL_BATCH}")
    if (args.coordinator is None) != (args.process_id is None):
        parser.error("--coordinator and --process-id go together")
    if args.coordinator:
        train(args)
    else:
        launch(args.processes)


if __name__ == "__main__":
    main()
