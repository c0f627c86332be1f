"""A wheel, an sdist and a git URL, each in a new environment outside the checkout."""

import json
import shutil
import subprocess
from configparser import ConfigParser

import pytest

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
    needed = f"{settings['DEFAULT']['requirements']} {settings['extras']['files']}"
    return needed.replace(">=", "==").split()


@pytest.mark.parametrize("kind", ["wheel", "sdist, lowest versions", "git"])
def test_a_clean_install(kind, dist, tmp_path):
    if kind == "git":
        packages = [f"jax-dataloader[files] @ git+file://localhost{ROOT}"]
    else:
        (file,) = dist.glob("*.whl" if kind == "wheel" else "*.tar.gz")
        packages = [f"{file}[files]", *([] if kind == "wheel" else lowest_versions())]
    python("-m", "venv", "--without-pip", tmp_path / "env")
    fresh = tmp_path / "env/bin/python"
    python(
        "-m", "pip", "--python", fresh, "install", "--quiet", "--no-compile", *packages, timeout=600
    )
    shutil.copy(ROOT / "tests/main_job.py", tmp_path)
    done = subprocess.run(
        [fresh, "main_job.py"], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    *orders, for_torch, for_tf = done.stdout.splitlines()
    golden = json.loads((ROOT / "tests/fixtures/orders.json").read_text())
    assert orders == [str(golden[name][0][0]) for name in ("shuffle", "10**12 rows", "poisson")]
    assert "[torch]" in for_torch and "[tensorflow]" in for_tf
    assert [*tmp_path.glob("env/lib/*/site-packages/jax_dataloader/py.typed")]
    shutil.rmtree(tmp_path / "env")
