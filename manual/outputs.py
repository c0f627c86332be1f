"""Run pages, and store the results that they show: `python -m manual.outputs nbs/core.ipynb`.

With no page, it runs them all. With `--check` it stores nothing, and fails if a stored result differs.
A picture's pixels aren't compared, nor is the result of a cell whose comment says that it
"differs from run to run".
"""

import argparse
import base64
import difflib
import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path
from typing import Any

from execnb.shell import CaptureShell
from fastcore.nbio import read_nb, write_nb
from nbdev.clean import clean_nb
from PIL import Image

ROOT = Path(__file__).parent.parent
UNSHOWN = re.compile(r"^(# ?\| (hide|export|output: false)|show_doc\()", re.MULTILINE)
VARIES = re.compile(r"#.*differs from run to run")


def shrink_picture(output: dict[str, Any]) -> None:
    """A photograph is ten times smaller as a JPEG."""
    data = output.get("data", {})
    if len(encoded := "".join(data.get("image/png", ""))) < 300_000:
        return
    jpeg = io.BytesIO()
    Image.open(io.BytesIO(base64.b64decode(encoded))).convert("RGB").save(jpeg, "JPEG", quality=85)
    data["image/jpeg"] = base64.b64encode(jpeg.getvalue()).decode()
    del data["image/png"]


def code_cells(notebook: Any) -> list[Any]:
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def run(page: Path) -> Any:
    """The page with the results that it shows now."""
    notebook = read_nb(page)
    shell = CaptureShell(page.parent)
    try:
        with chdir(page.parent):
            shell.run_all(notebook, exc_stop=True, cell_timeout=600)
    except Exception as error:
        raise RuntimeError(shell.prettytb(page) or repr(error)) from None
    for cell in code_cells(notebook):
        shown = [] if UNSHOWN.search(cell.source) else cell.outputs
        cell.outputs = [each for each in shown if each.get("name") != "stderr"]  # progress bars
        for output in cell.outputs:
            shrink_picture(output)
    clean_nb(notebook)
    return notebook


def shown_lines(cell: Any) -> list[str]:
    lines = []
    for output in cell.outputs:
        data = output.get("data", {})
        if any(kind.startswith("image/") for kind in data):
            lines.append("(a picture)")
        else:
            lines += "".join(output.get("text") or data["text/plain"]).splitlines()
    return lines


def differences(stored: Any, fresh: Any) -> Iterator[str]:
    for old, new in zip(code_cells(stored), code_cells(fresh), strict=True):
        if not VARIES.search(old.source):
            names = f"stored, in cell {old.idx_}", "now"
            yield from difflib.unified_diff(shown_lines(old), shown_lines(new), *names, lineterm="")


def check(page: Path) -> str:
    """What is wrong with the page, if anything."""
    try:
        found = list(differences(read_nb(page), run(page)))
    except RuntimeError as error:
        return str(error)
    if not found:
        return ""
    name = os.path.relpath(page, ROOT)
    advice = f"If the new one is right, store it with: python -m manual.outputs {name}"
    return "\n".join([f"{name} shows a stale result. {advice}", *found])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", nargs="*", type=Path, default=sorted(ROOT.glob("nbs/**/*.ipynb")))
    parser.add_argument("--check", action="store_true")
    arguments = parser.parse_args()
    # The pages share a process, and one that imports TensorFlow fixes the backend of Keras.
    os.environ["KERAS_BACKEND"] = "jax"
    faults = []
    for page in [page.resolve() for page in arguments.pages]:
        if arguments.check:
            faults.append(check(page))
        else:
            write_nb(run(page), page)
        print("Ran", page, flush=True)
    if any(faults):
        sys.exit("\n\n".join(filter(None, faults)))


if __name__ == "__main__":
    main()
