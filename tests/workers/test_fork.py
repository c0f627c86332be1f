"""Worker processes see what a fork would, and don't repeat each other's draws."""

import random
import subprocess
import sys
import textwrap
from importlib import import_module

import numpy as np
import pytest

import jax_dataloader as jdl
from tests.support import ROOT, assert_same_tree, python, rows_of

PROCESSES = {"num_workers": 2, "worker_type": "process"}

MODULES = {
    "recipe/__init__.py": "",
    "recipe/late.py": "SHIFT = 0",
    "recipe/config.py": """
        import dataclasses
        MODE = "small"
        @dataclasses.dataclass
        class Options:
            scale: int = 1
        OPTIONS = Options()
    """,
    "recipe/steps.py": """
        import functools, os
        SHIFT, STARTED = 0, 0
        WORDS = open(os.path.join(os.path.dirname(__file__), "late.py"))

        def scaler(k):
            return lambda i: i * k + STARTED

        def start(_):
            global STARTED
            STARTED = 100

        def same(i):
            return i

        def wrapped(i):
            return i

        @functools.cache
        def shifted(i):
            return i + SHIFT

        scale, untouched, jitted, imported = scaler(1), scaler(1), same, same

        class Steps:
            static = staticmethod(same)
            size = property(lambda self: 0)

            def __init__(self):
                self.held = shifted

            def first(self):
                return 1

            def __len__(self):
                return 4

            def __getitem__(self, i):
                WORDS.seek(0)
                steps = scale, untouched, jitted, imported, wrapped, self.static, self.held
                return [int(step(i)) for step in steps] + [self.size, self.first(), WORDS.read(1)]

        class Other:
            def first(self):
                return 2
    """,
    "recipe/closures.py": """
        import os
        MISSING = object()

        def memo(function):
            known = {}
            def wrapper(key):
                if key not in known:
                    known[key] = function(key)
                return known[key]
            return wrapper

        def counter(step):
            count = 0
            def counted(given=MISSING):
                nonlocal count
                count += step
                return count if given is MISSING else -1
            return counted

        @memo
        def decorated(_):
            return os.getpid()

        assigned, kept, replaced = memo(lambda _: os.getpid()), counter(1), counter(1)

        def row(_):
            return decorated(0) == os.getpid(), assigned(0) == os.getpid(), kept(), replaced()
    """,
    "recipe/data.py": """
        import os, threading
        import numpy as np
        from recipe import config
        from recipe.config import OPTIONS
        SIZE, TABLE, MODEL = 32, None, None
        LOCK, MISSING = threading.Lock(), object()
        RNG = np.random.default_rng(0)

        def load(i):
            return i

        def tuned():
            return tuned.level, os.environ.get("RECIPE")

        def scale(options=OPTIONS):
            return options.scale

        def is_missing(value=MISSING, other=0):
            return value is MISSING

        class Base:
            offset = 0

        class Data(Base):
            augment = True

            def __init__(self):
                self.rng = np.random.default_rng(0)

            def __len__(self):
                return 16

            @property
            def size(self):
                return SIZE

            def __getitem__(self, i):
                from .late import SHIFT
                with LOCK:
                    return {
                        "augment": self.augment, "offset": self.offset, "size": self.size,
                        "mode": getattr(config, "MO" + "DE"), "scale": scale(), "shift": SHIFT,
                        "table": TABLE[i], "loaded": load(i), "missing": is_missing(),
                        "tuned": str(tuned()),
                        "model": globals()["MO" + "DEL"] is None,
                        "draws": np.array([self.rng.random(), RNG.random()]),
                    }
    """,
}


@pytest.fixture
def data(tmp_path, monkeypatch):
    (tmp_path / "recipe").mkdir()
    for name, text in MODULES.items():
        (tmp_path / name).write_text(textwrap.dedent(text))
    monkeypatch.syspath_prepend(tmp_path)
    import_module("recipe.late")
    yield import_module("recipe.data")
    for name in [name for name in sys.modules if name.split(".")[0] == "recipe"]:
        del sys.modules[name]


@pytest.mark.start_method("loky")
def test_processes_see_the_programs_settings_and_draw_anew(backend, data, monkeypatch):
    data.tuned.level = 1
    data.Data.augment = False
    data.Base.offset = 3
    data.SIZE = 224
    data.TABLE = np.arange(2000) * 2
    data.MODEL = np.zeros(2000)  # which no code names
    data.config.MODE = "large"
    data.config.OPTIONS.scale = 5
    data.load = lambda i: -i
    sys.modules["recipe.late"].SHIFT = 7
    expected = {"augment": False, "offset": 3, "size": 224, "mode": "large", "scale": 5, "shift": 7}
    expected |= {"table": 2, "loaded": -1, "missing": True, "model": True, "tuned": "(1, None)"}
    count = 2 if backend == "jax" else 1

    def second_row(batches):
        return {name: batches[0][name][1] for name in expected}

    with jdl.DataLoader(data.Data(), backend, 2, num_workers=count) as loader:
        first = list(loader)
        assert second_row(first) == expected
        data.SIZE = 32
        monkeypatch.setenv("RECIPE", "new")
        second = list(loader)
        assert second_row(second) == expected | {"size": 32, "tuned": "(1, 'new')"}
        del data.Base.offset
        data.Data.offset = 4
        if backend == "jax":
            assert second_row(list(loader))["offset"] == 4
    draws = np.concatenate([batch["draws"] for batch in first + second])
    assert len(np.unique(draws)) == draws.size == 64


def test_processes_keep_the_closures_that_importing_makes(data, tmp_path):
    script = f"""
import sys, jax_dataloader as jdl
sys.path.insert(0, {str(tmp_path)!r})
from recipe import closures

closures.row(0)
closures.replaced = closures.counter(5)
rows = jdl.as_dataset(range(1)).map(closures.row)
loader = jdl.DataLoader(rows, num_workers=1, worker_type="process")
print(*(column[0] for column in list(loader)[0]))
"""
    assert python("-c", script).strip() == "True True 1 5"


def test_processes_get_a_scripts_functions_and_what_it_has_replaced(data, tmp_path):
    script = f"""
import functools, sys, jax, jax_dataloader as jdl
sys.path.insert(0, {str(tmp_path)!r})
from recipe import steps

@functools.lru_cache
def factorial(n):
    return n * factorial(n - 1) if n else 1

class Script(steps.Steps):
    @functools.cached_property
    def six(self):
        return factorial(3)

    def __getitem__(self, i):
        return *super().__getitem__(i), self.six

original = steps.wrapped
steps.wrapped = functools.wraps(original)(lambda i: original(i) + 20)
steps.scale, steps.jitted, steps.imported = steps.scaler(10), jax.jit(lambda i: i + 5), jax.numpy.square
steps.Steps.static, steps.Steps.size = staticmethod(lambda i: -i), property(lambda self: 9)
steps.Steps.first, steps.SHIFT = steps.Other.first, 40
loader = jdl.DataLoader(Script(), sampler=[3], num_workers=1, worker_init_fn=steps.start)
print(*(column[0] for column in list(loader)[0]))
steps.WORDS = open(steps.__file__)
try:
    list(loader)
except TypeError as error:
    print(*error.__notes__[:1])
"""
    row, refusal = python("-c", script).splitlines()
    assert row == "130 103 8 9 23 -3 43 9 2 S 6"
    assert "recipe.steps.WORDS" in refusal


@pytest.mark.start_method("loky")
def test_processes_agree_on_the_hash_of_a_string(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    dataset = jdl.as_dataset(range(2)).map(lambda _: hash("cat"))
    with jdl.DataLoader(dataset, worker_init_fn=abs, **PROCESSES) as loader:
        first, second = rows_of(loader)
    assert first == second


class Drawing:
    def __init__(self):
        self.draws = [
            np.random.default_rng(0).random,
            np.random.default_rng(0).random,
            np.random.default_rng(1).random,
            np.random.Generator(np.random.Philox(0)).random,
            np.random.RandomState(0).randn,
            np.random.RandomState(np.random.PCG64(2)).randn,
            random.Random(0).random,
            random.random,
            np.random.rand,
        ]

    def __len__(self):
        return 16

    def __getitem__(self, _):
        return np.array([draw() for draw in self.draws])


def test_draws_in_processes_differ_and_dont_depend_on_the_count():
    def draws(count):
        dataset = Drawing()
        if count == 1:
            dataset[0]  # as a run might that is later resumed without it
        with jdl.DataLoader(dataset, batch_size=2, num_workers=count) as loader:
            return np.concatenate(list(loader))

    found = draws(2)
    assert_same_tree(found[:, 0], found[:, 1])  # they were seeded alike
    assert len(np.unique(found[:, 1:])) == 16 * 8
    assert_same_tree(draws(1), found)


def test_a_generator_that_a_process_seeds_is_left_alone():
    rng = np.random.RandomState(9)
    dataset = jdl.as_dataset(range(4)).map(lambda _: rng.rand())
    with jdl.DataLoader(dataset, worker_init_fn=rng.seed, **PROCESSES) as loader:
        expected = np.stack([np.random.RandomState(n).rand(2) for n in (0, 1)], 1)
        assert rows_of(loader) == expected.reshape(4, 1).tolist()


def test_processes_that_split_a_stream_shuffle_alike_and_torchs_generator_differs():
    import torch

    rng = np.random.default_rng(0)
    generator = torch.Generator().manual_seed(0)

    class Split:
        def __iter__(self):
            info = torch.utils.data.get_worker_info()
            for start in (0, 8):
                yield from (start + rng.permutation(8))[info.id :: info.num_workers].tolist()

    def noisy(i):
        return i, rng.random(), torch.rand((), generator=generator).item()

    dataset = jdl.as_dataset(Split()).map(noisy)
    with jdl.DataLoader(dataset, presplit="workers", num_workers=2) as loader:
        rows, *draws = map(np.concatenate, zip(*loader))
    assert sorted(rows) == list(range(16)) and len(np.unique(draws)) == 32


@pytest.mark.parametrize("kind", ["thread", "process"])
def test_a_process_that_leaves_an_endless_loader_exits_in_silence(kind):
    script = f"""
import numpy as np, jax_dataloader as jdl
rows = jdl.as_dataset(np.zeros((64, 50_000), np.float32)).map(lambda row: row + 1).repeat()
loader = jdl.DataLoader(rows, "jax", 8, num_workers=1, worker_type="{kind}", device="cpu")
for step, batch in enumerate(loader):
    if step == 5:
        break
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
