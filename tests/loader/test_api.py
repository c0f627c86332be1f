"""Every name in the manual stays, and takes the arguments that it took."""

import inspect
import json
import re
from operator import attrgetter

import pytest

import jax_dataloader as jdl
from tests.support import ROOT

# A name under `jdl`, then each parameter's name, kind and default. Entries are only ever added.
RELEASED = json.loads((ROOT / "tests/fixtures/signatures.json").read_text())


def parameters(value):
    found = inspect.signature(value).parameters.values()
    return [
        f"{p.name} {p.kind.name} {'' if p.default is p.empty else repr(p.default)}" for p in found
    ]


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_name(name):
    value = attrgetter(name)(jdl)
    if RELEASED[name] is not None:
        # A later release may add keyword-only arguments with defaults, and nothing else.
        kept = [
            p
            for p in parameters(value)
            if p in RELEASED[name] or not re.search("KEYWORD_ONLY .", p)
        ]
        assert kept == RELEASED[name]


def linked(pattern):
    """The names on the API page that link to an anchor. The manual's build checks that it exists."""
    page = (ROOT / "nbs/api.qmd").read_text()
    return set(re.findall(rf"\[`{pattern}`\]\([\w/.]+#[\w.]+\)", page))


def test_the_api_page_links_every_method():
    classes = jdl.Dataset, jdl.DataLoader
    methods = {name for kind in classes for name, _ in inspect.getmembers(kind, inspect.isfunction)}
    assert linked(r"\.(\w+)\(\)") == {name for name in methods if not name.startswith("_")}


def test_the_api_page_links_every_public_name():
    listed = linked(r"([\w.]+)")
    public = {name for name in jdl.__all__ if not inspect.ismodule(getattr(jdl, name))}
    inner = {
        f"{module}.{name}"
        for module in ("loaders", "vision", "audio", "video")
        for name in getattr(jdl, module).__all__
    }
    assert listed == public | inner
    assert listed <= RELEASED.keys()


def test_the_dataloader_page_has_each_argument_with_its_default():
    cells = json.loads((ROOT / "nbs/core.ipynb").read_text())["cells"]
    page = next(text for cell in cells if "## Arguments" in (text := "".join(cell["source"])))
    rows = re.findall(r"^\| `(\w+)` \| (?:`(.*?)` )?\|", page.split("## What a")[0], re.MULTILINE)
    defaults = {
        each.name: "" if each.default is each.empty else repr(each.default).replace("'", '"')
        for each in inspect.signature(jdl.DataLoader).parameters.values()
        if each.kind is not each.VAR_KEYWORD
    }
    assert dict(rows) == defaults | {"multiprocessing_context": ""}
