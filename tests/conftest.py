import gc
import multiprocessing
import os
from collections import Counter

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # hundreds of processes import the package

import jax
import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from jax_dataloader._runners import auto
from tests.support import ABSENT, BACKENDS, usual_priority

gc.disable()  # until the first test
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_disable_most_optimizations", True)  # what is compiled here hardly runs
multiprocessing.set_forkserver_preload(["torch", "datasets", "pytest", "tests.support"])
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Hypothesis also draws the constants that it finds in the imported modules of the package, so a
# test's inputs would depend on which tests ran before it. No setting turns that off.
if "JDL_EXAMPLES" not in os.environ:
    providers.HypothesisProvider._local_constants = providers.Constants()


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    """Row counts go into a cache of the tests' own. Models stay in the user's."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    os.environ.setdefault("HF_HOME", f"{cache}/huggingface")
    os.environ.setdefault("PIP_CACHE_DIR", f"{cache}/pip")
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """TensorFlow, torch and JAX hold millions of objects, which each collection would go through."""
    gc.collect()
    gc.freeze()
    gc.enable()


@pytest.fixture(autouse=True)
def at_usual_priority():
    usual_priority()


@pytest.fixture(autouse=True)
def start_method(request, monkeypatch):
    """A fresh worker takes up to 3 s to import its libraries. So only tests/workers starts fresh
    ones, unless they need torch; the others are forked from a server. The mark overrides that."""
    mark = request.node.get_closest_marker("start_method")
    of_workers = request.path.parent.name in ("workers", "release")
    processes_for = auto.processes_for

    def start(workers, context, loads_torch, count=None):
        is_default = context is None or context.get_start_method() == "loky"
        forks = mark.args[0] == "forkserver" if mark else loads_torch or not of_workers
        if is_default and forks:
            context = multiprocessing.get_context("forkserver")
        return processes_for(workers, context, loads_torch, count)

    monkeypatch.setattr(auto, "processes_for", start)


@pytest.fixture(scope="session")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained("openai-community/gpt2", pad_token="<|endoftext|>")


def pytest_collection_modifyitems(items):
    """Starting worker processes is slow too. Slow files go first, so that the cores end together."""
    for item in items:
        if "process" in item.name:
            item.add_marker(pytest.mark.slow)
    slow = Counter(item.path for item in items if item.get_closest_marker("slow"))
    items.sort(key=lambda item: -slow[item.path])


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
