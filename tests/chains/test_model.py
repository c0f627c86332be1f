"""Random chains, read in random ways, against the model on lists in `model.py`.

To add a step, write its model there, and pair the two in `STEPS`.
"""

import functools
import gzip
import itertools
import json
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

import jax_dataloader as jdl
from tests.chains import model
from tests.support import Items, Rows, examples, saved

OTHER = list(range(100_001, 100_031))
ENDLESS_STEPS = 7
# Real windows would take hundreds of passes over a few rows, and a case would never leave its first.
SMALL_WINDOWS = {
    "packing.windows._WINDOW": 12,
    "buckets.windows._WINDOW": 32,
    "buckets.windows._SAMPLE": 32,
    "buckets.windows._FEWEST_BATCHES": 2,
    "mix.mixture._DEALT": 32,
    "filter.BlockWork.block_rows": 16,
    "flat_map.Expand.block_rows": 8,
    "flat_map._UNSHUFFLED": 16,
    "take._UNSHUFFLED": 16,
}


def row(number):
    return {"id": int(number)}


def write(path, numbers):
    lines = "".join(json.dumps(row(number)) + "\n" for number in numbers)
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"id": numbers}), path, row_group_size=max(len(numbers) // 2, 1))
    elif path.suffix == ".csv":
        path.write_text("id\n" + "".join(f"{number}\n" for number in numbers))
    else:
        path.write_bytes(gzip.compress(lines.encode()) if path.suffix == ".gz" else lines.encode())


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    @functools.cache
    def folder(suffix, size):
        root = tmp_path_factory.mktemp("rows")
        for i, numbers in enumerate(np.array_split(np.arange(size), min(size, 3))):
            write(root / f"{i}.{suffix}", numbers.tolist())
        return root

    return folder


IN_MEMORY = {
    "arrays": lambda size: {"id": np.arange(size)},
    "list": lambda size: list(map(row, range(size))),
    "class": lambda size: Rows(size, row),
    "table": lambda size: pa.table({"id": np.arange(size)}),
    "iterable": lambda size: Items(size, row),
}
SUFFIXES = ["parquet", "jsonl", "csv", "jsonl.gz"]
SOURCES = [*IN_MEMORY, *SUFFIXES, *(f"uncounted {suffix}" for suffix in SUFFIXES)]


def source(kind, size, files):
    """The dataset and its model."""
    if kind == "generator":
        return jdl.as_dataset(map(row, range(size))), model.finite(list(range(size)))
    indexed = kind != "iterable" and not kind.startswith("uncounted")
    data = model.finite(list(range(size)), indexed=indexed)
    if kind in IN_MEMORY:
        return jdl.as_dataset(IN_MEMORY[kind](size)), data
    return jdl.FileDataset(files(kind.split()[-1], size), count=indexed), data


def pack(ds, split, most):
    """A document is its row's number plus 2, and up to two 1s."""
    packed = ds.map(lambda r: [r["id"] + 2] + [1] * (r["id"] % 3)).pack(
        5, 0, split=split, max_segments=None if split else most
    )
    return packed.flat_map(lambda r: [row(token - 2) for token in r["inputs"] if token > 1])


def pack_fields(ds):
    packed = ds.map(lambda r: {"a": [r["id"] + 1], "b": [1] * 2}).pack_fields({"a": 3, "b": 4})
    return packed.flat_map(lambda r: [row(token - 1) for token in r["a"] if token])


def mix(ds, weight, kind):
    other = {
        "arrays": {"id": np.array(OTHER)},
        "iterable": Items(len(OTHER), lambda i: row(OTHER[i])),
    }
    return jdl.MixedDataset({"a": ds, "b": other[kind]}, {"a": weight, "b": 1})


def subset(ds, stride):
    return jdl.Subset(ds, range(len(ds) if hasattr(ds, "__len__") else 1)[::-stride])


COUNT = [0, 1, 3, 3, 8, 8, 70]
FLAG = [False, True]
# The choices for a step's arguments, the package's step, and the model's.
STEPS = {
    "map": ((), lambda ds: ds.map(lambda r: row(model.changed(r["id"]))), model.map_),
    "map field": ((), lambda ds: ds.map(model.changed, field="id"), model.map_),
    "map batched": (
        (),
        lambda ds: ds.map(lambda b: {"id": model.changed(b["id"])}, batched=True),
        model.map_,
    ),
    "select": ((), lambda ds: ds.select_columns(x="id").select_columns(id="x"), model.unchanged),
    "filter": (
        ([2, 3, 4], FLAG),
        lambda ds, n, batched: ds.filter(lambda r: model.accepts(r["id"], n), batched=batched),
        lambda data, n, batched: model.filter_(data, n),
    ),
    "flat_map": (
        ([1, 2, 3],),
        lambda ds, most: ds.flat_map(lambda r: map(row, model.children(r["id"], most))),
        model.flat_map,
    ),
    "groups": (
        ([2, 3],),
        lambda ds, size: ds.flat_map(lambda r: [r] * size, together=True),
        model.groups,
    ),
    "take": ((COUNT,), lambda ds, count: ds.take(count), model.take),
    "skip": ((COUNT,), lambda ds, count: ds.skip(count), model.skip),
    "pack": ((FLAG, [None, 2]), pack, lambda data, split, most: model.pack(data, split)),
    "repeat": ((), lambda ds: ds.repeat(), model.repeat),
    "repeat count": (([1, 2],), lambda ds, count: ds.repeat(count), model.repeat_finitely),
    "pack_fields": ((), pack_fields, lambda data: model.pack(data, split=False)),
    "mix": (
        ([1, 2, 3], ["arrays", "iterable"]),
        mix,
        lambda data, weight, kind: model.mix(data, OTHER, weight),
    ),
    "subset": (([1, 2],), subset, model.subset),
    "concat": (
        (),
        lambda ds: jdl.ConcatDataset([ds, {"id": np.array(OTHER)}]),
        lambda data: model.concat(data, OTHER),
    ),
}


@dataclass
class Case:
    kind: str
    size: int
    steps: list
    sampler: str | None
    shuffle: bool
    buffer: int | None
    batch_size: int
    shards: int
    lanes_each: int | None
    last: str  # what becomes of a short batch
    presplit: bool
    look: bool
    stop: int  # the step at which a state is saved

    def has(self, *names):
        return any(step[0] in names for step in self.steps)


def draw_steps(random):
    names = []
    for place in range(random.randint(0, 4)):
        late = [name for name in STEPS if name not in ("subset", "concat")]
        name = random.choice([*(late if place > 1 else STEPS), "repeat"])
        names.append(name)
    # Pairs that chance would seldom try: any step after groups, and a cut of endless data.
    if names and random.random() < 0.1:
        names.insert(len(names) - 1, "groups")
    elif random.random() < 0.1:
        names[2:] = [random.choice(["repeat", "mix"]), random.choice(["take", "skip"])]
    return [(name, *map(random.choice, STEPS[name][0])) for name in names]


def draw_case(random):
    """Hypothesis would vary one choice at a time, and so try few chains."""
    case = Case(
        kind=random.choice(SOURCES),
        size=random.choice([1, 5, 12, 12, 23, 23, 23]),
        steps=draw_steps(random),
        sampler=random.choice([None] * 5 + ["list", "weighted", "buckets"]),
        shuffle=random.choice(FLAG),
        buffer=random.choice([None, 5, 16]),
        batch_size=random.choice([2, 4, 6]),
        shards=random.randint(1, 3),
        lanes_each=random.choice([None, None, 1, 2]),
        last=random.choice(["short", "drop", "pad"]),
        presplit=random.choice(FLAG),
        look=random.choice(FLAG),
        stop=random.randint(0, 5),
    )
    # These steps read ahead, which would take many passes over a few rows.
    has_windows = case.has("pack", "pack_fields", "filter") or case.sampler == "buckets"
    has_windows |= case.has("flat_map") and case.kind not in IN_MEMORY
    if has_windows and case.has("repeat", "mix"):
        return replace(case, size=60)
    return case


CASES = st.randoms(use_true_random=True).map(draw_case)


def build(case, files):
    """The dataset and its model, or `None` if a step is rightly refused."""
    ds, data = source(case.kind, case.size, files)
    for name, *arguments in case.steps:
        _, real, modelled = STEPS[name]
        try:
            after = modelled(data, *arguments)
        except model.Refused as refusal:
            with pytest.raises((TypeError, ValueError), match=str(refusal)):
                real(ds, *arguments)
            return None
        if (after.endless and name != "mix" and not after.values) or not data.values:
            break  # `test_chains.py` has the refusals of endless data without rows
        ds, data = real(ds, *arguments), after
    return ds, data


def options_for(case, data):
    """The loader's options, and the model of what its sampler draws."""
    options = {"generator": 3, "with_info": True, "num_shards": case.shards}
    # A small buffer is quicker to fill from endless data.
    expands = case.shuffle and case.has("flat_map", "pack", "pack_fields")
    small = case.buffer or (20 if case.has("repeat", "mix") else None)
    if case.sampler == "buckets":
        options["shuffle_buffer"] = small if expands else None
        by = jdl.BucketBatchSampler(
            lambda r: r["id"] % 5, case.batch_size, boundaries=[2, 4], shuffle=case.shuffle
        )
        return options | {"batch_sampler": by, "pad_batches": data.endless}, data
    options |= {"batch_size": case.batch_size, "drop_last": case.last == "drop"}
    options["pad_batches"] = case.last == "pad"
    size = len(list(data.rows())) if data.indexed else 0
    if case.sampler == "list" and size:
        order = [*range(size)[::-2], 0]
        return options | {"sampler": order}, model.sampled(data, order)
    if case.sampler == "weighted" and size:
        sampler = jdl.WeightedSampler(np.arange(size) + 1, replacement=False)
        return options | {"sampler": sampler}, replace(data, known=model.COUNTS)
    options["shuffle"] = case.shuffle
    if expands:
        options["shuffle_buffer"] = small
    elif case.shuffle and case.kind not in ("arrays", "list", "class", "table"):
        options["shuffle_buffer"] = case.buffer
    if data.endless and case.lanes_each:
        options["num_lanes"] = case.shards * case.lanes_each
    if case.presplit and case.kind == "iterable" and not case.has("mix"):
        options |= {"presplit": "hosts", "num_lanes": None}
    return options, data


def has_true_cause(error, case, options):
    """Whether the case has what a refusal says of it."""
    repeats = case.has("repeat", "repeat count", "mix")
    lanes = options.get("num_lanes") or case.shards
    lanes_are_given = lanes > 1 and (options.get("num_lanes") or options.get("presplit"))
    causes = {
        "gave no rows": repeats and case.has("filter", "flat_map", "take", "skip"),
        "it has no rows": repeats and case.has("take", "skip"),
        "has dropped every row": repeats and case.has("filter", "flat_map"),
        "gave no row for that": case.has("pack", "pack_fields") and options.get("pad_batches"),
        "files for": repeats and case.kind.startswith("uncounted") and min(case.size, 3) < lanes,
        "so much of it would be padding": case.has("pack", "pack_fields")
        and case.has("mix")
        and lanes > 1,
        "is shuffled whole. Omit it": options.get("shuffle_buffer")
        and "uncounted" not in case.kind,
        "skip of endless data": repeats and case.has("skip") and lanes_are_given,
        "would part the rows that flat_map": case.has("groups")
        and (
            case.has("mix", "pack", "pack_fields") or case.sampler == "buckets" or lanes_are_given
        ),
    }
    return any(true and words in str(error) for words, true in causes.items())


def numbers(batch):
    return np.asarray(batch.data["id"])[batch.mask].tolist()


def read(loader, data):
    return list(map(numbers, itertools.islice(loader, ENDLESS_STEPS if data.endless else None)))


def check_resume(case, make, data, expected):
    """A look and a restore leave no trace."""
    stop = min(case.stop, len(expected) - 1)
    first = make()
    if case.look:
        assert numbers(next(iter(first))) == expected[0]
        assert first.step == 0
    batches = iter(first)
    assert [numbers(next(batches)) for _ in range(stop)] == expected[:stop]
    second = make(generator=4)
    second.load_state_dict(saved(first))
    if case.look:
        assert numbers(next(iter(second))) == expected[stop]
    assert read(second, data)[: len(expected) - stop] == expected[stop:]


def check_cut_of_endless(case, files, options, got):
    """On any hosts, `take` and `skip` cut the order that the data has on one lane."""
    name, count = case.steps[-1]
    start = count if name == "skip" else 0
    ds, data = build(replace(case, steps=case.steps[:-1]), files)
    if data.endless and "batch_size" in options:
        alone = {"num_shards": 1, "batch_size": start + len(got), "pad_batches": False}
        loader = jdl.DataLoader(ds, **options | alone, shard_index=0)
        assert got == numbers(next(loader))[start:]


def check_generator(case, files, options, expected):
    """It gives what the iterable does, and then neither it nor a part of it is read again."""
    ds, data = build(replace(case, kind="generator"), files)
    assert read(jdl.DataLoader(ds, **options, shard_index=0), data) == expected
    for again in (ds, ds.take(3), ds.skip(3)) if expected else ():
        with pytest.raises(RuntimeError, match="used up"):
            list(again)


def check(case, files, ds, data, options):
    def make(shard=case.stop % case.shards, **changes):
        return jdl.DataLoader(ds, **options | changes, shard_index=shard)

    shards = [read(make(shard), data) for shard in range(case.shards)]
    assert len(set(map(len, shards))) == 1, "the shards take different numbers of steps"
    size = None if case.sampler == "buckets" else case.batch_size
    ways = case.last == "drop", options.get("shuffle", case.shuffle and not size)
    if "presplit" in options:  # each host keeps all that its stream gives
        got = shards[-1]
        model.check(data, got, size, *ways, lanes=1)
    else:
        got = [list(itertools.chain(*parts)) for parts in zip(*shards)]
        lanes = (options.get("num_lanes") or case.shards) if data.endless else 1
        in_chunks = case.kind in SUFFIXES and not data.endless
        model.check(
            data, got, size and size * case.shards, *ways, case.shards if in_chunks else lanes
        )
    if got:
        check_resume(case, make, data, shards[case.stop % case.shards])
    if case.kind == "iterable" and not case.has("repeat", "repeat count", "mix"):
        check_generator(case, files, options, shards[0])
    if got and case.steps and case.steps[-1][0] in ("take", "skip") and "presplit" not in options:
        check_cut_of_endless(case, files, options, list(itertools.chain(*got)))


@pytest.fixture(scope="module", autouse=True)
def small_windows():
    with pytest.MonkeyPatch.context() as patch:
        for name, size in SMALL_WINDOWS.items():
            patch.setattr(f"jax_dataloader._steps.{name}", size)
        yield


@pytest.mark.filterwarnings("ignore:The files will be read at random", "ignore:A window of buckets")
@settings(max_examples=examples(60))
@given(case=CASES)
def test_a_loader_gives_what_the_model_does(files, case):
    options = {}
    try:
        if built := build(case, files):
            options, data = options_for(case, built[1])
            check(case, files, built[0], data, options)
        event("agrees" if built else "refused: needs indices")
    except ValueError as error:
        if not has_true_cause(error, case, options):
            raise
        event(f"refused: {str(error)[:24]}")
