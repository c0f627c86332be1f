"""Tokenize folders of text once, and pretrain a tiny transformer on their mixture. Run it again to resume.

Each folder holds Parquet or JSON Lines files with a "text" field. With no folder, two are made from
the standard library's sources and docstrings. For several hosts, run it on each with the same
--coordinator and --hosts, and that host's --host. A checkpoint resumes on any number of hosts that
divides 4. The tokens are saved beside the checkpoints, in a folder that all hosts must see.
"""

import argparse
import ast
import json
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import fsspec
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pyarrow as pa
import pyarrow.parquet as pq
from jax.experimental.multihost_utils import sync_global_devices
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tqdm import tqdm
from transformers import AutoTokenizer

import jax_dataloader as jdl

LENGTH, GLOBAL_BATCH, LANES, WIDTH, HEADS, VOCABULARY = 48, 8, 4, 32, 2, 50257
END = 50256
Params = dict[str, jax.Array]
optimizer = optax.adam(1e-2)


def write_text(root: Path) -> None:
    (root / "code").mkdir(), (root / "prose").mkdir()
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:64]:
        source = path.read_text("utf-8")
        pq.write_table(
            pa.table({"text": source.split("\n\n")}), root / f"code/{path.stem}.parquet", 64
        )
        nodes = [
            n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.FunctionDef | ast.ClassDef)
        ]
        with fsspec.open(f"{root}/prose/{path.stem}.jsonl.zst", "wt", compression="zstd") as file:
            file.writelines(json.dumps({"text": ast.get_docstring(n) or ""}) + "\n" for n in nodes)


def sample_folders(root: Path) -> list[str]:
    """They are written once, since a save can't be resumed from other files than it began with."""
    if jax.process_index() == 0 and not root.exists():
        root.parent.mkdir(parents=True, exist_ok=True)
        unfinished = Path(tempfile.mkdtemp(dir=root.parent))
        write_text(unfinished)
        unfinished.rename(root)
    sync_global_devices("written")
    return [f"{root}/code", f"{root}/prose"]


def tokenize_once(folders: list[str], root: Path) -> list[Path]:
    """The hosts share the folders. A save that is finished is only checked, and one that was killed goes on."""
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")

    def tokenize(batch: dict[str, Any]) -> list[np.ndarray]:
        documents = tokenizer([text or "" for text in batch["text"]], verbose=False)["input_ids"]
        return [np.array([*ids, END], np.uint16) for ids in documents]

    saves = [root / f"{i}-{Path(folder).name}" for i, folder in enumerate(folders)]
    for i in range(jax.process_index(), len(folders), jax.process_count()):
        documents = jdl.FileDataset(folders[i], columns=["text"]).map(tokenize, batched=True)
        documents.filter(lambda ids: len(ids) > 8).save(saves[i], num_workers=2, resume=True)
    sync_global_devices("tokenized")
    return saves


def make_loader(saves: list[Path], anneal_from: int, mesh: Mesh) -> jdl.DataLoader:
    # All rows have one length, so the weights count tokens.
    sources = [jdl.TokenDataset(path, LENGTH, eos_token_id=END) for path in saves]
    # The folders have equal shares at first. Later the last one has three times the share of another.
    equal = [1] * len(sources)
    schedule = [(0, equal), (anneal_from * GLOBAL_BATCH, [*equal[1:], 3])]
    return jdl.DataLoader(
        jdl.MixedDataset(sources, schedule),
        batch_size=GLOBAL_BATCH // jax.process_count(),
        shuffle=True,
        num_lanes=LANES,
        with_info=True,
        microbatches=2,
        device=NamedSharding(mesh, PartitionSpec("data")),
    )


def init() -> tuple[Params, Any]:
    shapes = {"tokens": (VOCABULARY, WIDTH), "positions": (LENGTH, WIDTH), "bias": (VOCABULARY,)}
    shapes |= {"qkv": (WIDTH, 3 * WIDTH), "up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    keys = jax.random.split(jax.random.key(0), len(shapes))
    params = {name: 0.02 * jax.random.normal(key, shapes[name]) for name, key in zip(shapes, keys)}
    return params, optimizer.init(params)


def row_losses(params: Params, rows: dict[str, jax.Array]) -> jax.Array:
    norm, segments, targets = jax.nn.standardize, rows["segment_ids"], rows["targets"]
    x = params["tokens"][rows["inputs"]] + params["positions"][rows["positions"]]
    q, k, v = jnp.split((norm(x) @ params["qkv"]).reshape(*x.shape[:2], 3 * HEADS, -1), 3, axis=2)
    same_document = segments[:, None, :, None] == segments[:, None, None, :]
    x += jax.nn.dot_product_attention(q, k, v, mask=same_document, is_causal=True).reshape(x.shape)
    x += jax.nn.gelu(norm(x) @ params["up"]) @ params["down"]
    logits = norm(x) @ params["tokens"].T + params["bias"]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(targets, 0))
    return losses.mean(1, where=targets != -100)


def train_step(model: tuple[Params, Any], batch: jdl.Batch) -> tuple[Any, Any]:
    """The new model, and each row's loss, source and sum of tokens."""
    params, state = model

    def accumulate(total: Params, rows: dict[str, jax.Array]) -> tuple[Params, jax.Array]:
        losses, pullback = jax.vjp(lambda params: row_losses(params, rows), params)
        (grads,) = pullback(jnp.full_like(losses, 1 / GLOBAL_BATCH))
        return jax.tree.map(jnp.add, total, grads), losses

    grads, losses = jax.lax.scan(accumulate, jax.tree.map(jnp.zeros_like, params), batch.data)
    updates, state = optimizer.update(grads, state)
    return (optax.apply_updates(params, updates), state), (
        losses,
        batch.source,
        batch.data["inputs"].sum(2),
    )


def train(args: argparse.Namespace, folders: list[str]) -> None:
    mesh, quiet = Mesh(np.array(jax.devices()), "data"), jax.process_index() > 0
    everywhere, root = NamedSharding(mesh, PartitionSpec()), args.checkpoints.resolve()
    model, step = (
        jax.jit(init, out_shardings=everywhere)(),
        jax.jit(train_step, out_shardings=everywhere),
    )
    options = ocp.CheckpointManagerOptions(
        max_to_keep=2, enable_async_checkpointing=False, cleanup_tmp_directories=True
    )
    with (
        make_loader(tokenize_once(folders, root / "tokens"), args.anneal_from, mesh) as loader,
        ocp.CheckpointManager(root / "steps", options=options) as saves,
    ):
        if latest := saves.latest_step():
            parts = ocp.args.Composite(
                model=ocp.args.StandardRestore(model), loader=ocp.args.JsonRestore()
            )
            restored = saves.restore(latest, args=parts)
            model = restored.model
            loader.load_state_dict(restored.loader)
        history = []
        for _ in tqdm(
            range(loader.step, args.steps), initial=loader.step, total=args.steps, disable=quiet
        ):
            model, results = step(model, next(loader))
            history.append(np.reshape(jax.device_get(results), (3, -1)))
            if loader.step % args.save_every and loader.step < args.steps:
                continue
            position = ocp.args.JsonSave(loader.state_dict())
            saves.save(
                loader.step,
                args=ocp.args.Composite(model=ocp.args.StandardSave(model), loader=position),
            )
            losses, sources, sums = np.concatenate(history[-args.save_every :], 1)
            each = [
                f"{Path(f).name} {losses[sources == i].mean():.2f}"
                for i, f in enumerate(folders)
                if i in sources
            ]
            if not quiet:
                tqdm.write(
                    f"Saved step {loader.step}. Loss: {', '.join(each)}. Sum of tokens: {sums.sum():.0f}"
                )
                sys.stdout.flush()
    # An untrained model's loss is that of guessing among all tokens.
    if history and not np.mean(history[-5:], (0, 2))[0] < np.log(VOCABULARY) - 0.5:
        sys.exit("The loss did not fall.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folders", nargs="*", help="folders, globs or URLs")
    parser.add_argument("--checkpoints", type=Path, default=Path("checkpoints/pretrain"))
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--save-every", type=int, default=20)
    parser.add_argument(
        "--anneal-from", type=int, default=40, help="the step at which the weights change"
    )
    parser.add_argument("--coordinator", help="host:port of host 0")
    parser.add_argument("--hosts", type=int, default=1, choices=[1, 2, 4])
    parser.add_argument("--host", type=int, default=0)
    args = parser.parse_args()
    if (args.hosts > 1) != bool(args.coordinator):
        parser.error("--coordinator and --hosts go together")
    if args.coordinator:
        bind = args.coordinator if args.coordinator.startswith("127.0.0.1:") else None
        options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": bind}
        jax.distributed.initialize(args.coordinator, args.hosts, args.host, **options)
    train(args, args.folders or sample_folders(args.checkpoints / "text"))


if __name__ == "__main__":
    main()
