"""Train a small graph network on made-up molecules, in batches that are padded to a budget."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_dataloader as jdl

NODES, EDGES, GRAPHS, KINDS, WIDTH = 512, 1024, 48, 4, 32
Graph = dict[str, np.ndarray]


def molecule(rng: np.random.Generator) -> Graph:
    """A tree of atoms. Its target is the number of bonds between atoms of one kind."""
    atoms = rng.integers(KINDS, size=rng.integers(5, 30))
    bonds = np.array([(i, rng.integers(i)) for i in range(1, len(atoms))])
    target = np.float32((atoms[bonds[:, 0]] == atoms[bonds[:, 1]]).sum())
    return {"atoms": atoms, "edges": np.concatenate([bonds, bonds[:, ::-1]]), "target": target}


def join(graphs: list[Graph]) -> Graph:
    """One graph of a fixed size. Its last node and last graph take up the padding."""

    def padded(parts: list[np.ndarray], size: int, value: int) -> np.ndarray:
        joined = np.concatenate(parts)
        return np.concatenate(
            [joined, np.full((size - len(joined), *joined.shape[1:]), value, joined.dtype)]
        )

    counts = [len(graph["atoms"]) for graph in graphs]
    firsts = np.cumsum([0, *counts])
    return {
        "atoms": padded([graph["atoms"] for graph in graphs], NODES, 0),
        "graph": padded([np.arange(len(graphs)).repeat(counts)], NODES, GRAPHS - 1),
        "edges": padded(
            [graph["edges"] + first for graph, first in zip(graphs, firsts)], EDGES, NODES - 1
        ),
        "target": padded([graph["target"][None] for graph in graphs], GRAPHS, 0),
        "real": np.arange(GRAPHS) < len(graphs),
    }


def loss(params: Graph, batch: Graph) -> jax.Array:
    nodes, (senders, receivers) = params["embed"][batch["atoms"]], batch["edges"].T
    messages = jax.nn.relu(
        jnp.concatenate([nodes[senders], nodes[receivers]], 1) @ params["message"]
    )
    nodes += jax.ops.segment_sum(messages, receivers, NODES)
    predicted = jax.ops.segment_sum(nodes @ params["out"], batch["graph"], GRAPHS)
    return ((predicted - batch["target"]) ** 2).mean(where=batch["real"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    args, rng = parser.parse_args(), np.random.default_rng(0)

    molecules = [molecule(rng) for _ in range(2000)]
    sizes = {
        "nodes": [len(m["atoms"]) for m in molecules],
        "edges": [len(m["edges"]) for m in molecules],
    }
    sampler = jdl.BudgetBatchSampler(
        sizes, {"nodes": NODES - 1, "edges": EDGES}, batch_size=GRAPHS - 1
    )
    loader = jdl.DataLoader(molecules, batch_sampler=sampler, collate_fn=jdl.on_samples(join))

    shapes = {"embed": (KINDS, WIDTH), "message": (2 * WIDTH, WIDTH), "out": (WIDTH,)}
    params = {name: jnp.asarray(rng.normal(0, 0.2, shape)) for name, shape in shapes.items()}
    optimizer, traces = optax.adam(1e-2), []
    state = optimizer.init(params)

    @jax.jit
    def step(params: Graph, state: optax.OptState, batch: Graph) -> tuple:
        traces.append(None)  # this line runs only when the step is compiled
        value, grads = jax.value_and_grad(loss)(params, batch)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, value

    for epoch in range(args.epochs):
        values, filled = [], []
        for batch in loader:
            params, state, value = step(params, state, batch)
            values.append(value)
            filled.append((batch["graph"] < GRAPHS - 1).mean())
        print(f"Epoch {epoch}: loss {np.mean(values):.3f}, nodes in use: {np.mean(filled):.1%}")
    print(f"Compilations: {len(traces)}")


if __name__ == "__main__":
    main()
