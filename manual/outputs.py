"""Run one page, and store the results that the manual shows: `python -m manual.outputs nbs/core.ipynb`."""

import base64
import io
import re
import sys
from contextlib import chdir
from pathlib import Path
from typing import Any

from execnb.shell import CaptureShell
from fastcore.nbio import read_nb, write_nb
from PIL import Image

UNSHOWN = re.compile(r"^(# ?\| (hide|export|output: false)|show_doc\()", re.MULTILINE)


def shrink_picture(output: dict[str, Any]) -> None:
    """A photograph is ten times smaller as a JPEG."""
    data = output.get("data", {})
    if len(encoded := "".join(data.get("image/png", ""))) < 300_000:
        return
    jpeg = io.BytesIO()
    Image.open(io.BytesIO(base64.b64decode(encoded))).convert("RGB").save(jpeg, "JPEG", quality=85)
    data["image/jpeg"] = base64.b64encode(jpeg.getvalue()).decode()
    del data["image/png"]


def main() -> None:
    path = Path(sys.argv[1]).resolve()
    notebook = read_nb(path)
    with chdir(path.parent):
        CaptureShell(path.parent).run_all(notebook, exc_stop=True)
    for cell in notebook.cells:
        if cell.cell_type != "code":
            continue
        shown = [] if UNSHOWN.search(cell.source) else cell.outputs
        cell.outputs = [each for each in shown if each.get("name") != "stderr"]  # progress bars
        for output in cell.outputs:
            shrink_picture(output)
    write_nb(notebook, path)


if __name__ == "__main__":
    main()
