"""Only damage is skipped, reads outside a loader draw anew, and slips get an error that helps."""

import shutil
import urllib.request

import numpy as np
import pytest
import torch
from PIL import Image

import jax_dataloader as jdl
from tests.stores.web import web_server
from tests.support import Rows, assert_same_tree, noisy, whole

pytestmark = pytest.mark.filterwarnings("ignore:Skipped")


@pytest.mark.parametrize(
    "error", [ImportError(), MemoryError(), OSError(5, "I/O error"), ConnectionError(), NameError()]
)
def test_only_damage_is_skipped(backend, error):
    def fail(_):
        raise error

    rows = jdl.as_dataset(np.arange(3))
    for dataset in (Rows(3, fail), rows.map(fail, batched=True), rows.map(fail).filter(bool)):
        with pytest.raises(type(error)):
            list(jdl.DataLoader(dataset, backend, 2, on_error="skip"))


def test_a_folder_that_has_gone_is_not_skipped(backend, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    Image.new("RGB", (2, 2)).save(folder / "a.png")
    (folder / "b.png").write_text("no image")
    paths = sorted(folder.iterdir())
    ours = jdl.vision.ImageFolder(folder).map(jdl.vision.Decode(), field="image")
    own = Rows(2, lambda i: {"image": np.array(Image.open(paths[i]))})
    loaders = [jdl.DataLoader(each, backend, 2, on_error="skip") for each in (ours, own)]
    for loader in loaders:
        assert [len(batch["image"]) for batch in loader] == [1] and loader.skipped == [1]
    shutil.rmtree(folder)
    for loader in loaders:
        with pytest.raises(FileNotFoundError):
            list(loader)


def test_a_busy_server_is_not_skipped(tmp_path):
    with web_server(tmp_path, busy_until=float("inf")) as server:
        urls = jdl.as_dataset([f"{server.url}/a.png"])
        for fetch in (urllib.request.urlopen, jdl.vision.Decode()):
            with pytest.raises(OSError, match="503"):
                whole(urls.map(fetch), on_error="skip")


def test_skipping_changes_nothing_where_no_row_is_bad(backend):
    def run(**options):
        calls = []

        def add_noise(x):
            calls.append(len(x))
            return x + jdl.get_rng().random(len(x))

        dataset = jdl.as_dataset([{"x": i} for i in range(6)]).map(
            add_noise, batched=True, field="x"
        )
        return list(jdl.DataLoader(dataset, backend, 3, **options)), calls

    assert_same_tree(run(on_error="skip"), run())


def test_each_packed_row_that_is_skipped_is_listed(backend):
    packed = jdl.as_dataset([[i % 2] * 4 for i in range(100)]).pack(4, 9)
    loader = jdl.DataLoader(
        packed.map(lambda row: 1 // int(row["inputs"][0])), backend, 8, on_error="skip"
    )
    assert sum(map(len, loader)) == 50 and loader.skipped == list(range(-1, -51, -1))


def test_reads_outside_a_loader_draw_anew():
    def read():
        jdl.manual_seed(42)
        noise = jdl.as_dataset([0]).map(noisy)
        crops = jdl.as_dataset(np.arange(10_000).reshape(1, 100, 100)).map(jdl.vision.RandomCrop(9))
        chain = noise.filter(bool)
        return [(noise[0][1], next(iter(chain))[1], crops[0][0, 0]) for _ in range(3)]

    draws = read()
    assert [len(set(each)) for each in zip(*draws)] == [3, 3, 3] and read() == draws


@pytest.mark.filterwarnings("ignore:.*fork")
def test_torchs_worker_processes_draw_anew_in_each_epoch():
    loader = torch.utils.data.DataLoader(jdl.as_dataset([0, 0]).map(noisy), num_workers=2)
    assert len({float(draw) for _ in range(2) for _, draw in loader}) == 4


@pytest.mark.parametrize(
    "name, meant", [("seed", "generator"), ("key", "generator"), ("sharding", "device")]
)
def test_another_librarys_argument(backend, name, meant):
    with pytest.raises(TypeError, match=f"Pass it as {meant}="):
        jdl.DataLoader([0], backend, **{name: 0})


def test_a_batch_size_in_the_place_of_the_backend():
    with pytest.raises(TypeError, match="batch_size=32"):
        jdl.DataLoader([0], 32)


@pytest.mark.parametrize(
    "name, fix",
    [("step", r"set_step\(5\)"), ("epoch", r"set_epoch\(5\)"), ("shuffle", "new loader")],
)
def test_an_assignment_that_would_do_nothing(name, fix):
    with pytest.raises(AttributeError, match=fix):
        setattr(jdl.DataLoader([0]), name, 5)


def test_groups_of_unequal_length_give_a_short_error(tmp_path):
    import h5py

    with h5py.File(tmp_path / "a.h5", "w") as groups:
        for number in range(30):
            groups[f"demo_{number:02}/action"] = np.full(2 + number, number)
        with pytest.raises(ValueError, match="among 30 arrays.*ConcatDataset") as raised:
            jdl.DataLoader(groups)
        assert len(str(raised.value)) < 500
        steps = jdl.ConcatDataset([groups[name] for name in groups])
        assert jdl.WindowDataset(steps, 2, by="__part__")[1]["action"].tolist() == [1, 1]


def test_by_names_a_column_that_was_left_out(tmp_path):
    (tmp_path / "a.csv").write_text("episode,x\n0,1\n1,2\n")
    with pytest.raises(ValueError, match="no field 'episode'.*columns="):
        jdl.random_split(jdl.FileDataset(tmp_path, columns=["x"]), [0.5, 0.5], by="episode")


def test_a_masked_array_names_its_row(tmp_path):
    rows = jdl.as_dataset([{"x": np.ma.masked_equal([0, row], 2)} for row in range(3)])
    for collate in (None, jdl.PadCollate()):
        with pytest.raises(TypeError, match="row 2 of field 'x'.*masked array"):
            list(jdl.DataLoader(rows, batch_size=3, collate_fn=collate))
    with pytest.raises(TypeError, match="row 2.*masked array"):
        rows.save(tmp_path / "save")
    with pytest.raises(TypeError, match=r"entry \[2\]"):
        jdl.DataLoader({"x": np.ma.masked_equal([0, 1, 2], 2)})


def test_indexing_by_a_column_or_by_several_rows(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1,4\n2,5\n3,6\n")
    dataset = jdl.FileDataset(tmp_path)
    with pytest.raises(TypeError, match="whole column") as error:
        dataset["y"]
    advice = str(error.value).partition("write ")[2].removesuffix(".")
    assert eval(advice, {"jdl": jdl, "dataset": dataset}).tolist() == [4, 5, 6]
    with pytest.raises(TypeError, match=r"jdl\.Subset"):
        dataset[[0, 2]]
    assert whole(jdl.Subset(dataset, [0, 2]))["y"].tolist() == [4, 6]


def test_a_list_of_texts_is_named_as_one_field():
    data = jdl.as_dataset([{"words": ["a", "b", "c"], "pair": (1, 2)}]).map(str, field="word")
    with pytest.raises(ValueError, match=r"fields are \['words', 'pair.0', 'pair.1'\]"):
        data[0]
