"""Token files and .npy files."""

import bz2
import gzip
import lzma
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_dataloader as jdl
from tests.files.written import in_memory
from tests.support import assert_same_tree, first, python, whole

TOKENS = np.uint16([1, 2, 0, 3, 4, 5, 0, 6, 7])
ROWS = {
    "inputs": np.int32([[1, 2, 0, 3], [4, 5, 0, 6]]),
    "targets": np.int32([[2, 0, -100, 4], [5, 0, -100, 7]]),
    "segment_ids": np.int32([[1, 1, 1, 2], [1, 1, 1, 2]]),
    "positions": np.int32([[0, 1, 2, 0], [0, 1, 2, 0]]),
}


def llm_c(tokens, magic=20240520, version=1):
    return np.int32([magic, version, len(tokens), *[0] * 253]).tobytes() + tokens.tobytes()


def megatron(folder, tokens, code):
    tokens.tofile(folder / "text.bin")
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 3, 4)
    parts = np.int32([3, 4, 2]), np.int64([0, 3, 7]) * tokens.itemsize, np.int64([0, 1, 2, 3])
    (folder / "text.idx").write_bytes(head + b"".join(part.tobytes() for part in parts))


DOCUMENTS = np.split(TOKENS, [3, 7])
WRITERS = {
    "save": lambda at: jdl.as_dataset(DOCUMENTS).save(at),
    "save of dicts": lambda at: jdl.as_dataset(
        [{"id": "x", "input_ids": d.tolist()} for d in DOCUMENTS]
    ).save(at),
    "Megatron": lambda at: megatron(at, TOKENS, 8),
    "Megatron, int32": lambda at: megatron(at, TOKENS.astype("i4"), 4),
    "llm.c": lambda at: (at / "a.bin").write_bytes(llm_c(TOKENS)),
    "llm.c, uint32": lambda at: (at / "a.bin").write_bytes(llm_c(TOKENS.astype("u4"), 20240801, 7)),
    "npy": lambda at: np.save(at / "a.npy", TOKENS.astype(">i8")),
    "headerless nanoGPT": lambda at: (TOKENS.tofile(at / "train.bin"), (at / "meta.pkl").touch()),
    "headerless OLMo": lambda at: TOKENS.tofile(at / "a.npy"),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_each_kind_of_file(kind, tmp_path, backend):
    WRITERS[kind](tmp_path)
    for path in (tmp_path, in_memory(tmp_path)):
        dataset = jdl.TokenDataset(
            path, 4, eos_token_id=0, dtype="u2" if "headerless" in kind else None
        )
        assert_same_tree(whole(dataset, backend), ROWS)
        assert_same_tree(dataset[-1], {name: rows[1] for name, rows in ROWS.items()})


def by_hand(tokens, length, eos):
    for start in range(0, len(tokens) - length, length):
        row, segment, position = {name: [] for name in ROWS}, 1, 0
        for token, following in zip(tokens[start : start + length], tokens[start + 1 :]):
            for name, value in zip(
                row, (token, -1 if token == eos else following, segment, position)
            ):
                row[name].append(value)
            segment, position = (segment + 1, 0) if token == eos else (segment, position + 1)
        yield row


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=40)
@given(
    st.lists(st.lists(st.integers(0, 3), max_size=30), min_size=1, max_size=4), st.integers(1, 6)
)
def test_any_files_give_the_rows_of_a_plain_loop(tmp_path_factory, files, length):
    folder = tmp_path_factory.mktemp("tokens")
    for i, tokens in enumerate(files):
        np.save(folder / f"{i}.npy", np.array(tokens, "u1" if i % 3 else "i8"))
    expected = [row for tokens in files for row in by_hand(tokens, length, 0)]
    for path in (folder, in_memory(folder)):
        dataset = jdl.TokenDataset(path, length, eos_token_id=0, ignore_index=-1)
        for order in {}, {"shuffle_buffer": 3}:
            batches = jdl.DataLoader(dataset, "jax", 5, True, with_info=True, **order)
            rows = {
                i: {k: v[j].tolist() for k, v in b.data.items()}
                for b in batches
                for j, i in enumerate(b.index)
            }
            assert rows == dict(enumerate(expected))


def test_rows_run_across_the_record_batches_of_a_save(tmp_path):
    tokens = np.arange(1_500_001, dtype=np.uint32)
    jdl.as_dataset(np.array_split(tokens, 777)).save(tmp_path)
    assert pa.ipc.open_file(tmp_path / "part-00000.jdl.arrow").num_record_batches > 2
    for path in (tmp_path, in_memory(tmp_path)):
        batch = whole(jdl.TokenDataset(path, 1500))
        assert (batch["inputs"].ravel() == tokens[:-1]).all() and (batch["segment_ids"] == 1).all()
        assert (batch["targets"].ravel() == tokens[1:]).all()


def test_it_mixes_with_pack_in_one_dtype(tmp_path):
    np.save(tmp_path / "a.npy", TOKENS)
    sources = [jdl.TokenDataset(tmp_path, 4), jdl.as_dataset([[8, 9]]).pack(4, 0)]
    batches = first(jdl.DataLoader(jdl.MixedDataset(sources, [1, 1])), 6)
    assert {batch["inputs"][0, 0] for batch in batches} == {1, 4, 8}
    assert len({batch["inputs"].dtype for batch in batches}) == 1


@pytest.mark.parametrize(
    "write, dtype, cause",
    [
        (lambda at: TOKENS.tofile(at / "a.bin"), None, "Pass dtype="),
        (lambda at: TOKENS.tofile(at / "a.bin"), "u4", "no whole number"),
        (lambda at: (at / "a.bin").write_bytes(llm_c(TOKENS)[:-2]), None, "promises"),
        (lambda at: (at / "a.bin").write_bytes(llm_c(TOKENS)[:500]), "u2", "promises"),
        (lambda at: (at / "a.bin").write_bytes(llm_c(TOKENS)), "u4", "Omit dtype"),
        (lambda at: (at / "a.bin").write_bytes(llm_c(TOKENS, 20240522)), None, "evaluation file"),
        (lambda at: (at / "a.bin").write_bytes(llm_c(TOKENS, 20240522)), "u2", "evaluation file"),
        (lambda at: megatron(at, TOKENS[:-1], 8), None, "promises"),
        (lambda at: megatron(at, TOKENS, 7), None, "integer tokens"),
        (lambda at: np.uint32([1, 2**31, 3, 4, 5]).tofile(at / "a.bin"), "u4", "no vocabulary has"),
        (lambda at: np.uint16([1, 50256, 3, 4, 5]).tofile(at / "a.bin"), "i2", "token -15,280"),
        (lambda at: np.save(at / "a.npy", np.array([{}])), None, "object"),
        (lambda at: np.save(at / "a.npy", np.ones((9, 9), int)), None, "one axis"),
        (lambda at: jdl.as_dataset({"text": ["a"]}).save(at), None, r"\['text'\]"),
        (lambda at: (at / "a.jsonl").write_text("[1]"), "u2", "not a token file"),
    ],
)
def test_a_bad_file_is_named(tmp_path, write, dtype, cause):
    write(tmp_path)
    with pytest.raises(ValueError, match=f"{tmp_path}/.*{cause}"):
        whole(jdl.TokenDataset(tmp_path, 4, dtype=dtype))


def test_warnings(tmp_path):
    for name in ("fineweb_train_01", "fineweb_val_00"):
        TOKENS.tofile(tmp_path / f"{name}.bin")
    with pytest.warns(UserWarning, match="no eos_token_id=9"):
        jdl.TokenDataset(tmp_path / "*train*", 4, dtype="u2", eos_token_id=9)
    remote = jdl.TokenDataset(f"{in_memory(tmp_path)}/*train*", 4, dtype="u2")
    with pytest.warns(UserWarning, match="shuffle_buffer"):
        jdl.DataLoader(remote, shuffle=True)


MANY = """
import resource, sys, jax_dataloader as jdl
from tests.support import peak_memory
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
many = jdl.DataLoader(jdl.TokenDataset(sys.argv[1] + "/many", 4, dtype="u2"), "jax", 500, True)
huge = jdl.DataLoader(jdl.TokenDataset(sys.argv[1] + "/huge.bin", 1024, dtype="u2"), "jax", 8, True)
print(sum(len(batch["inputs"]) for batch in many), len(huge), next(huge)["inputs"].shape, peak_memory() < 4e8)
"""


@pytest.mark.slow
def test_many_files_and_a_huge_one(tmp_path):
    (tmp_path / "many").mkdir()
    for i in range(2000):
        TOKENS.tofile(tmp_path / f"many/{i}.bin")
    with open(tmp_path / "huge.bin", "wb") as file:
        file.truncate(100 << 30)
    assert python("-c", MANY, tmp_path) == "4000 6553600 (8, 1024) True\n"
    (tmp_path / "huge.bin").unlink()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["u1", ">f4", "U3"])
def test_npy_files(tmp_path, order, dtype, backend):
    rows = np.arange(200 * 6).reshape(200, 2, 3).astype(dtype)
    for i, part in enumerate(np.split(rows, [130, 130])):
        np.save(tmp_path / f"{i}.npy", np.asarray(part, order=order))
    for path in (tmp_path, in_memory(tmp_path)):
        for options in {}, {"shuffle_buffer": 50}:
            batch = whole(jdl.FileDataset(path), backend, shuffle=True, with_info=True, **options)
            np.testing.assert_array_equal(batch.data, rows[batch.index])
            assert len(set(batch.index)) == 200


def test_npy_files_beside_others(tmp_path):
    np.save(tmp_path / "mean.npy", np.zeros(3))
    np.save(tmp_path / "labels.npy", np.zeros(3, int))
    with pytest.raises(ValueError, match="int64 of shape.*labels.npy.*float64"):
        jdl.FileDataset(tmp_path)
    pq.write_table(pa.table({"x": [1]}), tmp_path / "data.parquet")
    assert len(jdl.FileDataset(tmp_path)) == 1


@pytest.mark.parametrize("name", ["input.txt", "text8"])
def test_text_is_not_read_as_tokens(tmp_path, name):
    (tmp_path / name).write_text("Before we proceed, hear me speak.\n" * 10)
    for dtype in (None, "uint16"):
        with pytest.raises(ValueError, match="it is text"):
            jdl.TokenDataset(tmp_path / name, 6, dtype=dtype)
    assert jdl.TokenDataset(tmp_path / name, 6, dtype="uint8")[0]["inputs"].tolist() == [*b"Before"]


@pytest.mark.parametrize("codec", ["gzip", "bz2", "lzma", "zstd"])
@pytest.mark.parametrize("dtype", [None, "uint8", "uint16"])
def test_compressed_bytes_are_not_read_as_tokens(tmp_path, codec, dtype):
    data = np.tile(TOKENS, 50).tobytes()
    compress = {"gzip": gzip.compress, "bz2": bz2.compress, "lzma": lzma.compress}.get(codec)
    packed = compress(data) if compress else pa.compress(data, codec, asbytes=True)
    (tmp_path / "train.bin").write_bytes(packed + bytes(len(packed) % 2))
    with pytest.raises(ValueError, match=r"train\.bin.*is compressed"):
        jdl.TokenDataset(tmp_path, 4, dtype=dtype)


@pytest.mark.parametrize("start", [b"\x1f\x8b", b"BZh\0"])
def test_tokens_may_begin_as_a_compressed_file_does(tmp_path, start):
    (tmp_path / "train.bin").write_bytes(start + TOKENS.tobytes())
    inputs = jdl.TokenDataset(tmp_path, 4, dtype="uint16")[0]["inputs"]
    assert inputs.tolist() == np.fromfile(tmp_path / "train.bin", "uint16", 4).tolist()


def test_tokens_under_another_name(tmp_path):
    rows = jdl.as_dataset([{"text": [1, 2, 3]}])
    rows.save(tmp_path / "a")
    with pytest.raises(ValueError, match="select_columns.input_ids="):
        jdl.TokenDataset(tmp_path / "a", 2)
    with pytest.raises(ValueError, match=r"\['text'\].*select_columns.input_ids="):
        whole(jdl.FileDataset(tmp_path / "a").pack(3, 0))
    renamed = jdl.FileDataset(tmp_path / "a").select_columns(input_ids="text")
    assert whole(renamed.pack(3, 0))["inputs"].tolist() == [[1, 2, 3]]
    rows.select_columns(input_ids="text").save(tmp_path / "b")
    assert jdl.TokenDataset(tmp_path / "b", 2)[0]["targets"].tolist() == [2, 3]


@pytest.mark.parametrize(
    "bad, fault",
    [
        (None, "is None"),
        ({"text": "a"}, r"has no field 'input_ids'. Its fields are \['text'\]"),
        ({"input_ids": None, "loss_mask": [1]}, "has None as 'input_ids'"),
        ({"input_ids": [1], "loss_mask": None}, "has None as 'loss_mask'"),
        ({"input_ids": [1]}, "has no field 'loss_mask'"),
    ],
)
def test_pack_names_the_document_that_lacks_a_field(bad, fault):
    with pytest.raises(ValueError, match=rf"\(row 1\) {fault}"):
        whole(jdl.as_dataset([{"input_ids": [1, 2], "loss_mask": [1, 1]}, bad]).pack(4, 0))
