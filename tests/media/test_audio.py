import numpy as np
import pytest

import jax_dataloader as jdl
from jax_dataloader.audio import AudioFolder, Decode, RandomCrop
from tests.media.files import panning, recording, sweep, video, write_tar
from tests.support import assert_same_tree, examples, whole

KINDS = ["WAV", "WAV FLOAT", "FLAC", "MP3", "OGG VORBIS", "OGG OPUS", "M4A"]


@pytest.mark.parametrize("kind", KINDS)
def test_the_whole_recording_at_another_rate(kind):
    found = Decode(16_000)(recording(sweep(3, 48_000), 48_000, kind))
    assert found.dtype == np.float32 and 0 <= len(found) - 48_000 <= 400 * (kind == "M4A")
    error = np.abs(found[:48_000] - sweep(3, 16_000))[200:-200].mean()
    assert error < (1e-4 if kind.startswith(("WAV", "FLAC")) else 0.02)


@pytest.mark.parametrize(
    ("stored", "rate"), [(48_000, 16_000), (44_100, 16_000), (8000, 22_050), (16_000, 16_000)]
)
@pytest.mark.parametrize("kind", KINDS)
def test_a_crop_is_that_part_of_the_whole(kind, stored, rate):
    stored = 24_000 if (kind, stored) == ("OGG OPUS", 44_100) else stored
    noise = np.random.default_rng(0).normal(0, 0.05, 3 * stored).astype(np.float32)
    data = recording(sweep(3, stored) + noise, stored, kind)
    everything = Decode(rate)(data)
    error = 4e-3 if kind == "OGG OPUS" else 1e-3  # its decoder for speech never forgets its past
    for seed in range(examples(15)):
        start = int(np.random.default_rng(seed).random() * (len(everything) - rate // 2 + 1))
        part = RandomCrop(0.5, rate=rate)(data, np.random.default_rng(seed))
        np.testing.assert_allclose(part, everything[start:][: rate // 2], atol=error, strict=True)


def test_channels_and_padding():
    data = recording(np.float32([[0.5, 0], [0.25, -0.75]]), 8, "WAV FLOAT")
    assert_same_tree(Decode(8)(data), np.float32([0.25, -0.25]))
    padded = RandomCrop(0.5, rate=8, mono=False)(data, np.random.default_rng())
    assert_same_tree(padded, np.float32([[0.5, 0], [0.25, -0.75], [0, 0], [0, 0]]))


def test_a_folder_of_mixed_rates(backend, tmp_path):
    for i, rate in enumerate([8000, 44_100, 48_000]):
        (tmp_path / f"{i}.flac").write_bytes(recording(sweep(1, rate), rate))
    decoded = whole(AudioFolder(tmp_path).map(Decode(16_000), field="audio"), backend)["audio"]
    assert np.abs(decoded - sweep(1, 16_000))[:, 200:-200].max() < 1e-3
    crops = AudioFolder(tmp_path).map(RandomCrop(0.1, rate=8000), field="audio")
    assert_same_tree(whole(crops, backend, num_workers=2), whole(crops))


def test_hugging_face_tar_and_tfds(tmp_path):
    import datasets

    from tests.files.prepared import prepare, tfds

    samples = sweep(0.1, 8000)
    data = recording(samples, 8000, "WAV FLOAT")
    table = datasets.Dataset.from_dict({"a": [{"bytes": data, "path": None}]})
    table = table.cast_column("a", datasets.Audio(decode=False)).cast_column("a", datasets.Audio())
    table.to_parquet(tmp_path / "a.parquet")
    feature = tfds.features.Audio(sample_rate=8000, dtype=np.float32)
    prepare(tmp_path / "tfds", {"a": feature}, {"train": [{"a": samples}]}, shards=1)
    prepared = jdl.TFDSDataset(tmp_path / "tfds", "train")
    for rows, field in [
        (jdl.as_dataset(table), "a"),
        (jdl.as_dataset(table.to_iterable_dataset()), "a"),
        (jdl.FileDataset(tmp_path / "a.parquet"), "a"),
        (jdl.FileDataset(write_tar(tmp_path / "a.tar", "wav", [data])), "wav"),
        (prepared.map(lambda a: {"array": a, "sampling_rate": 8000}, field="a"), "a"),
    ]:
        assert_same_tree(whole(rows.map(Decode(8000), field=field))[field], samples[None])
    with pytest.raises((TypeError, ValueError), match="sampling_rate"):
        whole(prepared.map(Decode(8000), field="a"))


def cut(kind):
    data = recording(sweep(3, 48_000), 48_000, kind)
    return data[: len(data) * 2 // 3]


@pytest.mark.parametrize("damage", [*KINDS, "empty", "text", "only video"])
def test_damage_names_the_file_and_can_be_skipped(damage, tmp_path):
    others = {"empty": b"", "text": b"<html>Not found</html>", "only video": video(panning(2))}
    (tmp_path / "bad.wav").write_bytes(others[damage] if damage in others else cut(damage))
    (tmp_path / "good.wav").write_bytes(recording(sweep(1, 8000), 8000, "WAV"))
    sounds = AudioFolder(tmp_path).map(Decode(8000), field="audio")
    with pytest.raises(ValueError) as caught:
        whole(sounds)
    assert "bad.wav" in str(caught.value)
    with pytest.warns(UserWarning, match="bad.wav"):
        assert whole(sounds, on_error="skip")["audio"].shape == (1, 8000)


def test_a_length_past_the_limit_is_refused_from_the_header():
    data = bytearray(recording(sweep(1, 8000), 8000))
    data[22:26] = (2**31).to_bytes(4)  # FLAC's count of samples
    with pytest.raises(ValueError, match="at most 536,870,912 are decoded at once"):
        Decode(8000)(bytes(data))
