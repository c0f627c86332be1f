"""Instruction-tune a tiny transformer, with the prompt masked, on padded, bucketed or packed batches."""

import argparse
import importlib
import inspect
import sys
from collections.abc import Iterator
from itertools import chain, islice, repeat
from typing import Any

import datasets
import jax
import jax.numpy as jnp
import numpy as np
import optax
from transformers import AutoTokenizer

import jax_dataloader as jdl

END_OF_TEXT = 0  # after renumbering
WIDTH, HEADS = 64, 4
Params = dict[str, Any]


def docstring_records() -> Iterator[dict[str, str]]:
    for name in (
        "os",
        "math",
        "random",
        "statistics",
        "operator",
        "inspect",
        "codecs",
        "shutil",
        "locale",
        "ast",
    ):
        for member, value in inspect.getmembers(importlib.import_module(name), inspect.isroutine):
            if not member.startswith("_") and (doc := inspect.getdoc(value)):
                summary = " ".join(doc.split("\n\n")[0].split())
                yield {
                    "instruction": "Describe this function.",
                    "input": f"{name}.{member}",
                    "output": summary,
                }


def read_records(path: str) -> datasets.Dataset:
    try:
        records = datasets.Dataset.from_json(path)
    except StopIteration:
        sys.exit(f"{path} has no records.")
    except Exception as error:
        sys.exit(f"Cannot read {path} as UTF-8 JSON or JSON Lines: {error.__cause__ or error!r}")
    for number, record in enumerate(records, 1):
        for field in ("instruction", "input", "output"):
            value = record.get(field)
            if not isinstance(value, str) and (field != "input" or value is not None):
                sys.exit(
                    f"Record {number} of {path} needs text as {field!r}, but has {value!r}. "
                    f"Its fields are {list(record)}."
                )
    if "input" not in records.column_names and len(records.column_names) > 2:
        print(f"Note: the records have no 'input'; their fields are {records.column_names}.")
    return records


def tokenize(records: datasets.Dataset) -> tuple[datasets.Dataset, int]:
    """The token dataset and its vocabulary's size. Only tokens that occur get a number, to keep the model tiny."""
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    numbers, rows = {tokenizer.eos_token_id: END_OF_TEXT}, []
    for record in records:
        # Apart, so that no token spans the end of the prompt.
        prompt = tokenizer.encode(
            "".join(f"{record[k]}\n\n" for k in ("instruction", "input") if record.get(k))
        )
        tokens = prompt + tokenizer.encode(record["output"])
        rows.append(
            {
                "input_ids": [numbers.setdefault(t, len(numbers)) for t in tokens],
                "prompt_length": len(prompt),
            }
        )
    return datasets.Dataset.from_list(rows), len(numbers)


def with_segments(batch: tuple[np.ndarray, np.ndarray]) -> dict[str, np.ndarray]:
    """A padded batch in a packed one's layout. Causal attention never sees the padding on the right."""
    inputs, targets = batch
    return {
        "inputs": inputs,
        "targets": targets,
        "segment_ids": np.ones_like(inputs),
        "positions": np.indices(inputs.shape)[1],
    }


def make_loader(dataset: datasets.Dataset, mode: str, length: int) -> jdl.DataLoader:
    if mode == "packed":
        packed = jdl.PackedDataset(dataset, length, END_OF_TEXT, mask_prompt=True, truncate=True)
        return jdl.DataLoader(packed, batch_size=2, shuffle=True, pad_batches=True)
    order, buckets = {"batch_size": 8, "shuffle": True}, None
    if mode == "bucketed":
        sampler = jdl.BucketBatchSampler(
            np.minimum(jdl.sequence_lengths(dataset), length), 8, num_buckets=5
        )
        order, buckets = {"batch_sampler": sampler}, sampler.boundaries
    collate = jdl.CausalLMCollate(
        END_OF_TEXT, allowed_max_length=length, buckets=buckets, mask_prompt=True
    )
    return jdl.DataLoader(
        dataset, collate_fn=jdl.Compose(collate, with_segments), pad_batches=True, **order
    )


def init(vocabulary: int, length: int) -> Params:
    shapes = {
        "tokens": (vocabulary, WIDTH),
        "positions": (length, WIDTH),
        "qkv": (WIDTH, 3 * WIDTH),
        "mix": (WIDTH, WIDTH),
        "up": (WIDTH, 4 * WIDTH),
        "down": (4 * WIDTH, WIDTH),
    }
    rng = np.random.default_rng(0)
    return {name: jnp.asarray(rng.normal(0, 0.05, shape)) for name, shape in shapes.items()}


def summed_loss(params: Params, batch: jdl.Batch) -> tuple[jax.Array, jax.Array]:
    """The loss summed over the answers' tokens, and their number."""
    data, norm = batch.data, jax.nn.standardize
    x = params["tokens"][data["inputs"]] + params["positions"][data["positions"]]
    q, k, v = jnp.split((norm(x) @ params["qkv"]).reshape(*x.shape[:2], 3 * HEADS, -1), 3, axis=2)
    same_document = data["segment_ids"][:, None, :, None] == data["segment_ids"][:, None, None, :]
    x += (
        jax.nn.dot_product_attention(q, k, v, mask=same_document, is_causal=True).reshape(x.shape)
        @ params["mix"]
    )
    x += jax.nn.gelu(norm(x) @ params["up"]) @ params["down"]
    counted = (data["targets"] != -100) & batch.mask[:, None]
    losses = optax.softmax_cross_entropy_with_integer_labels(
        norm(x) @ params["tokens"].T, jnp.maximum(data["targets"], 0)
    )
    return losses.sum(where=counted), counted.sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "file",
        nargs="?",
        help="JSON or JSON Lines of instruction, input and output; default: docstrings",
    )
    parser.add_argument("--mode", default="bucketed", choices=["padded", "bucketed", "packed"])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--length", type=int, default=128, help="the most tokens in a row")
    args = parser.parse_args()

    datasets.disable_progress_bars()
    records = (
        read_records(args.file)
        if args.file
        else datasets.Dataset.from_list(list(docstring_records()))
    )
    dataset, vocabulary = tokenize(records)
    lengths = jdl.sequence_lengths(dataset)
    print(
        f"{len(dataset)} records, {lengths.sum()} tokens; "
        f"{(lengths > args.length).sum()} cut to --length {args.length}"
    )
    loader = make_loader(dataset, args.mode, args.length)
    print(f"Padding: {jdl.diagnose(loader, len(loader)).padding:.1%}")

    params, optimizer, compilations = init(vocabulary, args.length), optax.adam(3e-3), []
    state = optimizer.init(params)

    @jax.jit
    def train_step(params: Params, state: Any, batch: jdl.Batch) -> tuple[Params, Any, jax.Array]:
        compilations.append(batch.data_shapes)  # runs only while tracing
        (loss, count), grads = jax.value_and_grad(summed_loss, has_aux=True)(params, batch)
        count = jnp.maximum(count, 1)
        updates, state = optimizer.update(jax.tree.map(lambda g: g / count, grads), state)
        return optax.apply_updates(params, updates), state, loss / count

    losses = []
    for step, batch in enumerate(islice(chain.from_iterable(repeat(loader)), args.steps), 1):
        params, state, loss = train_step(params, state, batch)
        losses.append(loss)
        if step % 20 == 0:
            print(f"Step {step}: loss {np.mean(losses[-20:]):.3f}")
    print(f"Compilations: {len(compilations)}")


if __name__ == "__main__":
    main()
