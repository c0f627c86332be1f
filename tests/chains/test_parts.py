"""`take` and `skip` of streams, and `flat_map`'s groups and buffer."""

import itertools
import json
import weakref

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jax_dataloader as jdl
from jax_dataloader._streams.memory import BufferMeter
from tests.chains.changed_orders import CHANGED, NEW, REFUSED, batches, groups, numbers, stream
from tests.support import ROOT, Items, first, peak_memory, reset_peak_memory, rows_of, saved

FIXTURES = ROOT / "tests/fixtures"


def flat(loader):
    return list(itertools.chain(*rows_of(loader)))


def ids(loader):
    return [number for batch in loader for number in batch["id"].tolist()]


def hosts(dataset, count, backend="jax", **options):
    options = {"shuffle": True, "generator": 0, "num_shards": count, **options}
    return [jdl.DataLoader(dataset, backend, shard_index=i, **options) for i in range(count)]


def global_rows(loaders, steps):
    return [row for _ in range(steps) for loader in loaders for row in next(loader).tolist()]


@pytest.mark.parametrize("name", CHANGED | REFUSED)
def test_a_state_of_format_4_goes_on_as_it_did(name):
    then = json.loads((FIXTURES / "chain_states_4.json").read_text())[name]
    loader, later = (CHANGED | REFUSED)[name](), (CHANGED | REFUSED)[name]()
    loader.load_state_dict(then["state"])
    assert batches(loader, 2) == then["next"][:2]
    later.load_state_dict(saved(loader))
    assert batches(later, 2) == then["next"][2:]


@pytest.mark.parametrize("name", CHANGED | NEW)
def test_a_seed_keeps_its_order(name):
    expected = json.loads((FIXTURES / "chain_orders_5.json").read_text())[name]
    assert batches((CHANGED | NEW)[name]()) == expected


def test_take_and_skip_of_endless_data_count_the_loaders_order(backend):
    endless = jdl.as_dataset(np.arange(1000)).repeat()
    options = {"batch_size": 10, "shuffle": True, "generator": 5}
    expected = flat(first(jdl.DataLoader(endless, **options), 6))
    taken = jdl.DataLoader(endless.take(30), backend, **options)
    assert flat(taken) == expected[:30] and max(expected[:30]) > 500
    assert set(flat(taken)) != set(expected[:30])
    assert flat(first(jdl.DataLoader(endless.skip(30), backend, **options), 3)) == expected[30:]


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("shuffle", [False, True])
def test_take_and_skip_of_endless_data_are_complementary_on_any_hosts(count, shuffle):
    endless = jdl.as_dataset(np.arange(100)).filter(lambda n: n % 5).repeat()
    options = {"batch_size": 8 // count, "shuffle": shuffle}
    taken = global_rows(hosts(endless.take(40), count, **options), 5)
    rest = global_rows(hosts(endless.skip(40), count, **options), 5)
    assert sorted(taken + rest) == [n for n in range(100) if n % 5]
    mixed = jdl.MixedDataset([endless.skip(40), np.full(9, -1)], [1, 1])
    assert [n for n in global_rows(hosts(mixed, count, **options), 4) if n >= 0] == [
        n for n in global_rows(hosts(mixed, 1, batch_size=8, shuffle=shuffle), 4) if n >= 0
    ]


def test_skip_of_endless_data_on_lanes_is_refused():
    with pytest.raises(ValueError, match="Omit num_lanes, or call skip before repeat"):
        next(jdl.DataLoader(numbers().repeat().skip(8), batch_size=8, num_lanes=2))
    loaders = hosts(numbers().skip(8).repeat(), 2, batch_size=4, num_lanes=4)
    assert sorted(global_rows(loaders, 4)) == list(range(8, 40))


@pytest.mark.parametrize("make", [lambda: (n for n in range(10)), lambda: iter(range(10))])
def test_a_generator_gives_one_of_its_parts_and_refuses_the_other(make):
    expected = {"take": [0, 1, 2], "skip": list(range(3, 10))}
    for one, other in itertools.permutations(expected):
        source = make()
        parts = {name: getattr(jdl.as_dataset(source), name)(3) for name in expected}
        assert flat(jdl.DataLoader(parts[one], batch_size=10)) == expected[one]
        for reader in parts[other], jdl.DataLoader(parts[other]), parts[other].dataset:
            with pytest.raises(RuntimeError, match="a new generator for each part"):
                list(reader)
        assert list(getattr(jdl.as_dataset(make()), other)(3)) == expected[other]


def test_take_and_skip_of_a_presplit_stream_count_the_hosts_own_rows():
    own = jdl.as_dataset(Items(20))
    for dataset, expected in (own.take(1000), range(20)), (own.skip(5), range(5, 20)):
        for loader in hosts(dataset, 2, batch_size=5, shuffle=False, presplit="hosts"):
            assert flat(loader) == list(expected)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_uncounted_files_are_cut_in_two_and_keep_their_shuffle(tmp_path, suffix):
    for i in range(2):
        part = range(3000 * i, 3000 * i + 3000)
        if suffix == "parquet":
            pq.write_table(pa.table({"id": part}), tmp_path / f"{i}.parquet", row_group_size=500)
        else:
            (tmp_path / f"{i}.jsonl").write_text("".join(f'{{"id": {n}}}\n' for n in part))
    files = jdl.FileDataset(tmp_path, count=False).select_columns("id")
    assert ids(jdl.DataLoader(files.take(1700), batch_size=500)) == list(range(1700))
    rest = files.skip(1000).skip(700)
    assert ids(jdl.DataLoader(rest, batch_size=500)) == list(range(1700, 6000))
    mixed = ids(jdl.DataLoader(rest, batch_size=500, shuffle=True, shuffle_buffer=400))
    assert sorted(mixed) == list(range(1700, 6000)) and np.ptp(mixed[:400]) > 1000
    on_lanes = first(jdl.DataLoader(rest.repeat(), batch_size=700, num_lanes=7, shuffle=True), 20)
    assert set(ids(on_lanes)) == set(range(1700, 6000))
    assert list(files.skip(6000)) == []


def test_a_skip_that_would_spoil_the_shuffle_is_refused():
    data = jdl.as_dataset(np.arange(30_000))

    def odd(dataset):
        return dataset.filter(lambda batch: batch % 2 == 1, batched=True)

    options = {"batch_size": 5000, "shuffle": True}
    with pytest.raises(ValueError, match="skip on the data itself.*shuffle_buffer=10_000"):
        next(jdl.DataLoader(odd(data).skip(5), **options))
    for loader in (
        jdl.DataLoader(odd(data.skip(10)), **options),
        jdl.DataLoader(odd(data).skip(5), shuffle_buffer=10_000, **options),
    ):
        assert sorted(flat(loader)) == list(range(11, 30_000, 2))


def assert_whole_groups(rows, size=3):
    firsts = rows[::size]
    assert rows == [start + i for start in firsts for i in range(size)]
    assert firsts != sorted(firsts) and all(start % size == 0 for start in firsts)


def test_groups_of_8_are_whole_on_8_hosts_with_4_rows_each(backend):
    prompts = numbers().flat_map(lambda n: range(8 * n, 8 * n + 8), together=True).repeat()
    eight = hosts(prompts, 8, backend, batch_size=4)
    assert_whole_groups(global_rows(eight, 3), 8)
    (one,) = hosts(prompts, 1, batch_size=32)
    one.load_state_dict(saved(eight[0]))
    assert global_rows([one], 2) == global_rows(eight, 2)


@pytest.mark.parametrize(
    "dataset",
    [groups(stream()), groups(numbers()).take(60), groups(stream()).skip(30)],
    ids=["stream", "take", "skip"],
)
def test_groups_are_whole_across_buffers(dataset):
    assert_whole_groups(
        flat(jdl.DataLoader(dataset, batch_size=7, shuffle=True, shuffle_buffer=20))
    )


@pytest.mark.parametrize("source", [numbers, stream])
@pytest.mark.parametrize("together", [False, True])
def test_a_later_flat_map_keeps_the_groups(backend, source, together):
    sixes = groups(source()).flat_map(lambda n: [2 * n, 2 * n + 1], together=together)
    assert_whole_groups(global_rows(hosts(sixes.repeat(), 2, backend, batch_size=4), 12), 6)


@pytest.mark.parametrize(
    "pack",
    [
        lambda ds: ds.pack(8, 0),
        lambda ds: ds.pack(8, 0, split=True),
        lambda ds: ds.map(lambda tokens: {"inputs": tokens}).pack_fields({"inputs": 8}),
    ],
)
def test_packing_refuses_groups(pack):
    prompts = jdl.as_dataset([1, 2])
    with pytest.raises(ValueError, match="Packing would part the rows"):
        list(pack(prompts.flat_map(lambda n: [[n], [n]], together=True)))
    for advised in prompts.flat_map(lambda n: [[n], [n]]), prompts.map(lambda n: [n, n]):
        (row,) = pack(advised)
        assert sorted(row["inputs"][row["inputs"] > 0]) == [1, 1, 2, 2]


@pytest.mark.parametrize("name", REFUSED)
def test_what_would_part_the_groups_is_refused(name):
    with pytest.raises(ValueError, match="would part the rows that flat_map keeps together"):
        next(REFUSED[name]())


def test_the_advice_for_groups_works():
    assert_whole_groups(
        global_rows(hosts(groups(numbers()).repeat(), 2, batch_size=6, num_lanes=4), 9)
    )
    mixed = groups(jdl.MixedDataset([numbers(), np.arange(50, 60)], [1, 1]))
    assert_whole_groups(global_rows(hosts(mixed, 2, batch_size=4), 9))


def test_shuffle_buffer_counts_the_rows_of_flat_map_and_few_inputs_are_held():
    class Episode:
        def __init__(self, number):
            self.number = number
            alive.add(self)

        def __deepcopy__(self, memo):
            return self

    def steps(episode):
        counts.append(len(alive))
        return [episode.number] * 10

    alive = weakref.WeakSet()
    counts = []
    dataset = jdl.as_dataset(Items(400, Episode)).flat_map(steps)
    rows = flat(jdl.DataLoader(dataset, batch_size=500, shuffle=True, shuffle_buffer=1000))
    assert sorted(rows) == sorted(list(range(400)) * 10)
    assert len(set(rows[:500])) > 90 and max(counts) < 60


@pytest.mark.parametrize("count", [True, False])
def test_files_of_2_gb_of_episodes_are_shuffled_with_a_few_held(tmp_path, count):
    frames = np.zeros((5, 2_000_000), np.uint8)
    # Links to one file of 10 MB stand for 200 of them.
    table = pa.table({"frames": [frames.tobytes()]})
    pq.write_table(table, tmp_path / "episode", compression="none", write_statistics=False)
    (tmp_path / "all").mkdir()
    for i in range(200):
        (tmp_path / f"all/{i}.parquet").hardlink_to(tmp_path / "episode")
    episodes = jdl.FileDataset(tmp_path / "all", count=count)
    steps = episodes.flat_map(lambda row: [len(row["frames"])] * 10)
    before = reset_peak_memory()
    batch = next(jdl.DataLoader(steps, batch_size=10, shuffle=True, shuffle_buffer=300))
    assert batch.tolist() == [10_000_000] * 10
    assert peak_memory() - before < 900e6


@pytest.mark.parametrize("step", ["flat_map", "take", "skip"])
def test_a_default_buffer_that_passes_its_limit_is_refused(monkeypatch, step):
    monkeypatch.setattr(BufferMeter, "limit", 1_000_000)
    frames = Items(400, lambda _: np.zeros(10_000, np.uint8))
    dataset = {
        "flat_map": jdl.as_dataset([0]).flat_map(lambda _: frames),
        "take": jdl.as_dataset(frames).take(400),
        "skip": jdl.as_dataset(frames).skip(0),
    }[step]
    with pytest.raises(ValueError, match="Pass shuffle_buffer="):
        next(jdl.DataLoader(dataset, shuffle=True))
    assert len(list(jdl.DataLoader(dataset, batch_size=100, shuffle=True, shuffle_buffer=200))) == 4


class Reshuffled:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.rng.permutation(48).tolist())


def test_skip_refuses_a_stream_that_reshuffles_itself():
    import tensorflow as tf

    late = tf.data.Dataset.range(24).concatenate(tf.data.Dataset.range(24, 48).shuffle(24, seed=1))
    for source in Reshuffled(), late:
        data = jdl.as_dataset(source)
        assert len(flat(jdl.DataLoader(data.take(30)))) == 30
        with pytest.raises(ValueError, match="share rows with take"):
            list(jdl.DataLoader(data.map(int).skip(30)))
    once = tf.data.Dataset.range(48).shuffle(48, seed=1, reshuffle_each_iteration=False)
    data = jdl.as_dataset(once)
    parts = [flat(jdl.DataLoader(part, shuffle=True)) for part in (data.take(12), data.skip(12))]
    assert sorted(parts[0] + parts[1]) == list(range(48))


class Lines:
    def __init__(self, file):
        self.file = file

    def __iter__(self):
        return map(int, self.file)


def test_skip_does_not_use_up_an_open_file(tmp_path):
    (tmp_path / "lines").write_text("\n".join(map(str, range(100))))
    for given in Lines, lambda file: iter(Lines(file)):
        with open(tmp_path / "lines") as file:
            assert flat(jdl.DataLoader(jdl.as_dataset(given(file)).skip(97))) == [97, 98, 99]


def test_a_list_of_one_file_is_not_reshuffled(tmp_path):
    import tensorflow as tf

    (tmp_path / "lines").write_text("0\n1\n2\n3")
    lines = tf.data.Dataset.list_files(f"{tmp_path}/*").flat_map(tf.data.TextLineDataset)
    numbers = lines.map(tf.strings.to_number)
    assert flat(jdl.DataLoader(jdl.as_dataset(numbers).skip(2))) == [2, 3]
    assert jdl.DataLoader(numbers, batch_size=2).batch_at(1).tolist() == [2, 3]


class ByEpoch:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(np.random.default_rng(self.epoch).permutation(48).tolist())


def test_skip_refuses_the_users_new_epoch():
    import datasets

    table = datasets.Dataset.from_dict({"i": range(48)})
    for source in ByEpoch(), table.to_iterable_dataset(4).shuffle(seed=0):
        loader = jdl.DataLoader(jdl.as_dataset(source).skip(8), batch_size=8)
        source.set_epoch(0)
        assert sum(1 for _ in loader) == sum(1 for _ in loader) == 5
        source.set_epoch(1)
        with pytest.raises(ValueError, match="at epoch 1.*share rows with take"):
            next(iter(loader))


def test_skip_refuses_a_shuffle_of_two_files():
    class TwoFiles:
        def __iter__(self):
            for first_row in rng.permutation([0, 50]).tolist():
                yield from range(first_row, first_row + 50)

    for seed in range(40):
        rng = np.random.default_rng(seed)
        with pytest.raises(ValueError, match="share rows with take"):
            list(jdl.DataLoader(jdl.as_dataset(TwoFiles()).skip(10)))
