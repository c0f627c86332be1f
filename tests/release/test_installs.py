"""A wheel, an sdist and a git URL, each in a new environment outside the checkout."""

import json
import shutil
import subprocess
from configparser import ConfigParser

import numpy as np
import pytest

from tests.media.pictures import write_folder
from tests.support import ROOT, python

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    python("-m", "build", "--outdir", folder)  # builds the wheel from the sdist
    return folder


def lowest_versions():
    settings = ConfigParser()
    settings.read(ROOT / "settings.ini")
    needed = f"{settings['DEFAULT']['requirements']} {settings['extras']['files']} {settings['extras']['storage']}"
    return [each for each in needed.replace(">=", "==").split() if "[" not in each]


def run_installed(folder, packages, job, *arguments):
    """The lines that a job prints, in a new environment with just these packages."""
    python("-m", "venv", "--without-pip", folder / "env")
    fresh = folder / "env/bin/python"
    python(
        "-m", "pip", "--python", fresh, "install", "--quiet", "--no-compile", *packages, timeout=600
    )
    shutil.copy(ROOT / "tests/release" / job, folder)
    done = subprocess.run(
        [fresh, job, *arguments], cwd=folder, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    assert [*folder.glob("env/lib/*/site-packages/jax_dataloader/py.typed")]
    shutil.rmtree(folder / "env")
    return done.stdout.splitlines()


def test_the_wheel_with_only_vision(dist, tmp_path):
    packages = [f"{next(dist.glob('*.whl'))}[vision]"]
    batch, missing = run_installed(
        tmp_path, packages, "extra_job.py", "vision", write_folder(tmp_path / "photos")
    )
    assert batch == "(6, 16, 16, 3) [0, 0, 0, 1, 1, 1]" and "[records]" in missing


def test_a_git_url_with_only_records_and_so_no_tensorflow(tmp_path):
    from tests.files.prepared import prepare

    for name in ("tfrecord", "array_record"):
        prepare(tmp_path / name, {"id": np.int64}, {"train": [{"id": i} for i in range(5)]}, name)
    packages = [f"jax-dataloader[records] @ git+file://localhost{ROOT}"]
    *batches, missing = run_installed(
        tmp_path, packages, "extra_job.py", "records", "tfrecord", "array_record"
    )
    assert batches == ["[0, 1, 2, 3, 4]"] * 2 and "[vision]" in missing


def test_the_sdist_with_only_files_at_the_lowest_versions(dist, tmp_path):
    packages = [f"{next(dist.glob('*.tar.gz'))}[files]", *lowest_versions()]
    *orders, for_torch, for_tf = run_installed(tmp_path, packages, "main_job.py")
    golden = json.loads((ROOT / "tests/fixtures/orders.json").read_text())
    assert orders == [str(golden[name][0][0]) for name in ("shuffle", "10**12 rows", "poisson")]
    assert "[torch]" in for_torch and "[tensorflow]" in for_tf
