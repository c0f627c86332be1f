import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # hundreds of processes import the package

import jax
import pytest
from hypothesis import HealthCheck, settings

from tests.support import ABSENT, BACKENDS, usual_priority

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    """Row counts go into a cache of the tests' own. Models stay in the user's."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    os.environ.setdefault("HF_HOME", f"{cache}/huggingface")
    os.environ.setdefault("PIP_CACHE_DIR", f"{cache}/pip")
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def at_usual_priority():
    usual_priority()


@pytest.fixture(scope="session")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained("openai-community/gpt2", pad_token="<|endoftext|>")


def pytest_collection_modifyitems(items):
    """Starting worker processes is slow too."""
    for item in items:
        if "process" in item.name:
            item.add_marker(pytest.mark.slow)


def skip_if_absent(report):
    text = str(report.longrepr)
    for name in ABSENT if report.failed else ():
        if f"No module named '{name}'" in text or f"This needs {name}," in text:
            report.outcome, report.longrepr = "skipped", (str(report.fspath), 0, f"needs {name}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return skip_if_absent((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return skip_if_absent((yield))


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param
