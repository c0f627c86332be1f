"""Run one page, and store the results that the manual shows: `python -m manual.outputs nbs/core.ipynb`."""

import re
import sys
from contextlib import chdir
from pathlib import Path

from execnb.nbio import read_nb, write_nb
from execnb.shell import CaptureShell

UNSHOWN = re.compile(r"^(# ?\| (hide|export|output: false)|show_doc\()", re.MULTILINE)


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
    write_nb(notebook, path)


if __name__ == "__main__":
    main()
