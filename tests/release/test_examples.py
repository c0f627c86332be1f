import json
import os
import re
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest
from datasets import Dataset
from PIL import Image

import jax_dataloader as jdl
from examples import instruction_tuning, private_training, quickstart
from tests.media.pictures import tile, write_folder
from tests.support import BACKENDS, ROOT, free_address, python

pytestmark = pytest.mark.slow


@pytest.fixture
def run(monkeypatch, capsys):
    def run(example, *arguments):
        monkeypatch.setattr(sys, "argv", ["example", *map(str, arguments)])
        example.main()
        return capsys.readouterr().out

    return run


def figure(name, output):
    return float(re.search(rf"{name}: ([\d.]+)", output)[1])


def test_quickstart(run):
    (output,) = {run(quickstart, "--backend", backend) for backend in BACKENDS}
    assert figure("accuracy", output) >= 95
    with pytest.raises(SystemExit, match="below 95%"):
        run(quickstart, "--epochs", 0)


def test_the_readmes_code(tmp_path):
    from tests.files.prepared import prepare, tfds

    data = write_folder(tmp_path / "data/photos").parent
    Dataset.from_dict({"text": ["Some prose. " * 999] * 9}).to_parquet(data / "web/a.parquet")
    Dataset.from_dict({"episode_index": [0, 0, 1], "action": [[0.5]] * 3}).to_parquet(
        data / "episodes/a.parquet"
    )
    prepare(
        data / "tfds",
        {"image": tfds.features.Image()},
        {"train": [{"image": np.asarray(tile(0))}] * 3},
    )
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    assert len(blocks) == 4 and all(len(block.splitlines()) < 10 for block in blocks)
    # Each loop's assertion must be reached.
    code = re.sub(r"( +)assert ", r"\1print(end='.'); assert ", "print()\n".join(blocks))
    lines = python("-c", f"import os; os.chdir({str(tmp_path)!r})\n{code}").split("\n")
    assert lines == [".......", "...", "..", "."]


@pytest.mark.parametrize(
    ("mode", "compilations", "padding"), [("bucketed", 5, 30), ("packed", 1, 5)]
)
def test_instruction_tuning(run, mode, compilations, padding):
    output = run(instruction_tuning, "--mode", mode, "--steps", 60)
    losses = list(map(float, re.findall(r"loss ([\d.]+)", output)))
    assert losses[-1] < losses[0] - 0.5
    assert figure("Compilations", output) <= compilations and figure("Padding", output) < padding


def test_instruction_files(run, tmp_path):
    records = [
        {"instruction": "Greet.", "input": "", "output": "Héllo"},
        {"instruction": "Add.", "output": "2"},
    ]
    (tmp_path / "a.json").write_text(json.dumps(records, indent=2))
    (tmp_path / "b.jsonl").write_text("\r\n".join(map(json.dumps, records)), encoding="utf-8-sig")
    (output,) = {
        run(instruction_tuning, tmp_path / name, "--steps", 0, "--mode", "padded")
        for name in ("a.json", "b.jsonl")
    }
    assert output.startswith("2 records")
    (tmp_path / "c.json").write_text(json.dumps([*records, {"instruction": "Stop."}]))
    with pytest.raises(SystemExit, match="Record 3.*'output'"):
        run(instruction_tuning, tmp_path / "c.json")


def test_packed_and_unpacked_losses_are_equal():
    rng = np.random.default_rng(0)
    dataset = Dataset.from_list(
        [
            {"input_ids": rng.integers(0, 50, n).tolist(), "prompt_length": n // 2}
            for n in range(1, 20)
        ]
    )
    params, loss = instruction_tuning.init(50, 16), jax.jit(instruction_tuning.summed_loss)
    padded, bucketed, packed = (
        np.sum(
            [loss(params, batch) for batch in instruction_tuning.make_loader(dataset, mode, 16)], 0
        )
        for mode in ("padded", "bucketed", "packed")
    )
    assert padded[1] == packed[1] == bucketed[1] > 0
    np.testing.assert_allclose([bucketed[0], packed[0]], padded[0], rtol=1e-5)


def test_preferences(run):
    from examples import preferences

    output = run(preferences)
    assert "'No idea.<|im_end|>\\n'" in output and "(64, 64)" in output
    assert len(set(re.findall(r"'(\d+)'", output))) == 8


def test_private_training(run):
    output = run(private_training, "--seed", 0)
    assert (
        figure("accuracy", output) > 85
        and figure("Compilations", output) <= 2
        and 2 < figure("Epsilon", output) < 5
    )
    output = run(private_training, "--seed", 0, "--sample-rate", 0.0005, "--steps", 20)
    assert figure("Empty batches", output) > 0 and figure("Compilations", output) == 1


def test_clipping_respects_the_mask():
    data = np.array([[100.0] * 64, [np.nan] * 64])
    batch = jdl.Batch(data=data, label=np.array([1, 2]), mask=np.array([True, False]))
    assert np.linalg.norm(private_training.clipped_sum(np.zeros((64, 10)), batch)) == pytest.approx(
        1, rel=1e-5
    )


def test_graphs(run):
    from examples import graphs

    output = run(graphs)
    losses = list(map(float, re.findall(r"loss ([\d.]+)", output)))
    assert (
        losses[-1] < losses[0] / 10
        and figure("in use", output) > 95
        and figure("Compilations", output) == 1
    )


def test_image_folder(run, tmp_path):
    from examples import image_folder

    output = run(image_folder)
    assert "Unreadable: china/broken.jpg" in output and figure("accuracy", output) > 85
    assert run(image_folder, "--workers", 0) == output
    for name in ("cats", "dögs"):
        (tmp_path / name).mkdir()
        for mode in ("RGB", "L", "CMYK"):
            Image.new(mode, (50, 30)).save(tmp_path / name / f"{mode}.JPEG")
    (tmp_path / "cats/.DS_Store").touch()
    (tmp_path / "cats/cut.jpg").write_bytes((tmp_path / "cats/RGB.JPEG").read_bytes()[:-20])
    assert re.findall("Unreadable: (.*)", run(image_folder, tmp_path, "--epochs", 1)) == [
        "cats/cut.jpg"
    ]


def test_multi_host_survives_a_kill(tmp_path):
    unbroken = python("examples/multi_host.py", tmp_path / "unbroken").splitlines()[-1]
    command = [sys.executable, "examples/multi_host.py", tmp_path / "killed"]
    with subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as first:
        try:
            assert any(line.startswith("Saved step 20") for line in first.stdout)
        finally:
            os.killpg(first.pid, signal.SIGKILL)
    output = python(*command[1:])
    assert int(re.search(r"Resumed after step (\d+)", output)[1]) % 15  # within an epoch
    assert output.splitlines()[-1] == unbroken and unbroken.startswith("Finished 45 steps")


def test_pretraining_is_killed_on_two_hosts_and_resumed_on_one(tmp_path):
    def sums(output):
        return dict(re.findall(r"Saved step (\d+)\. Loss: code .*prose .*tokens: (\d+)", output))

    options = ["--steps", "20", "--save-every", "4", "--anneal-from", "10"]
    unbroken = sums(
        python("examples/pretrain.py", "--checkpoints", tmp_path / "unbroken", *options)
    )
    command = ["examples/pretrain.py", "--checkpoints", tmp_path / "killed", *options]
    cluster = ["--coordinator", free_address(), "--hosts", "2", "--host"]
    pipes = {"cwd": ROOT, "stdout": subprocess.PIPE, "text": True}
    hosts = [subprocess.Popen([sys.executable, *command, *cluster, host], **pipes) for host in "01"]
    try:
        before = sums(next(line for line in hosts[0].stdout if line.startswith("Saved step")))
    finally:
        for host in hosts:
            host.kill()
            host.communicate()
    after = sums(python(*command))
    assert list(before) == ["4"] and "4" not in after and len(after) >= 3
    assert {**before, **after}.items() <= unbroken.items() and "20" in after


def test_segmentation(run):
    from examples import segmentation

    output = run(segmentation)
    assert min(figure(name, output) for name in segmentation.CLASSES) > 0.9


def test_speech_of_mixed_rates_has_one_pitch(run):
    from examples import speech

    output = run(speech)
    found = dict(re.findall(r"\(80, (\d+)\): (\d+)", output))
    assert set(found) <= {"400", "800", "1600", "3000"} and sum(map(int, found.values())) == 64
    assert "Loudest mel bands: [11]" in output


def test_robot_policy(run):
    from examples import robot_policy

    output = run(robot_policy)
    assert figure("after", output) < figure("before", output) / 10
