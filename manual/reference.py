"""Turns each `show_doc(name)` cell into a table of arguments, when the manual is built."""

import inspect
import re
from dataclasses import is_dataclass
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any

from fastcore.docments import docments
from nbdev.process import Processor

SHOW_DOC = re.compile(r"^show_doc\(([\w.]+)\)$", re.MULTILINE)
SHARED_MODULES = "jax_dataloader.chains", "jax_dataloader"  # whose names any page may show


def one_line(text: str | None) -> str:
    return " ".join((text or "").split())


def parameters_of(thing: Any) -> list[inspect.Parameter]:
    found = inspect.signature(thing.__init__ if is_dataclass(thing) else thing).parameters.values()
    return [each.replace(annotation=each.empty) for each in found if each.name != "self"]


def call_of(name: str, thing: Any) -> str:
    return f"{name}{inspect.Signature(parameters_of(thing))}"


def short_call_of(name: str, thing: Any) -> str:
    """Without the defaults and the keywords, which the table has."""
    parameters = parameters_of(thing)
    names = [
        "*" * (each.kind is each.VAR_POSITIONAL) + each.name
        for each in parameters
        if each.kind not in (each.KEYWORD_ONLY, each.VAR_KEYWORD)
    ]
    if len(names) < len(parameters):
        names.append("...")
    return f"{name}({', '.join(names)})"


def argument_rows(thing: Any) -> list[str]:
    """An argument's meaning is the comment beside or above it."""
    comments = docments(thing, returns=False, args_kwargs=True)
    if not any(comments.values()):
        return []
    rows = ["| Argument | Default | Meaning |", "|---|---|---|"]
    for each in parameters_of(thing):
        if not comments.get(each.name):
            raise ValueError(
                f"{thing.__name__}'s {each.name} needs a comment, above it or on its line."
            )
        name = str(each).partition("=")[0]
        default = "" if each.default is each.empty else f"`{each.default!r}`".replace("'", '"')
        rows.append(f"| `{name}` | {default} | {one_line(comments[each.name])} |")
    return rows


def member_rows(cls: type, described: set[str]) -> list[str]:
    """The documented properties and methods that have no entry of their own."""
    rows = []
    for name, member in vars(cls).items():
        if name.startswith("_") or not member.__doc__:
            continue
        if isinstance(member, property):
            rows.append(f"| `.{name}` | {one_line(member.__doc__)} |")
        elif inspect.isfunction(member) and member.__qualname__ not in described:
            rows.append(f"| `.{call_of(name, member)}` | {one_line(member.__doc__)} |")
    return ["| Member | Meaning |", "|---|---|", *rows] if rows else []


def entry(path: str, thing: Any, described: set[str]) -> str:
    name = path.rpartition(".")[2]
    anchor = path.lower()
    arguments = argument_rows(thing)
    is_long = len(call_of(name, thing)) > 80
    call = short_call_of(name, thing) if arguments or is_long else call_of(name, thing)
    parts = [
        f"### `{call}` {{#{anchor} .entry}}",
        inspect.getdoc(thing) or "",
        "\n".join(arguments),
    ]
    if inspect.isclass(thing):
        parts.append("\n".join(member_rows(thing, described)))
    return "\n\n".join(filter(None, parts))


class Reference(Processor):
    def begin(self) -> None:
        # The directives are gone from the cells by now.
        exported = re.search(r"default_exp:? ([\w.]+)", Path(self.nb.path_).read_text("utf-8"))
        own = [f"jax_dataloader.{exported[1]}"] if exported else []
        self.modules = [import_module(name) for name in [*own, *SHARED_MODULES]]
        self.described = {path for cell in self.nb.cells for path in SHOW_DOC.findall(cell.source)}

    def cell(self, cell: Any) -> None:
        if cell.cell_type != "code" or not (found := SHOW_DOC.search(cell.source)):
            return
        path = found[1]
        module = next(each for each in self.modules if hasattr(each, path.partition(".")[0]))
        cell.source = entry(path, attrgetter(path)(module), self.described)
        cell.cell_type = "markdown"
        cell.pop("outputs", None)
        cell.pop("execution_count", None)
