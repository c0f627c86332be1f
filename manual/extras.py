"""Install each extra alone, from the wheel and from the git URL, and run its first example.

`python -m manual.extras [extra ...]` checks the last commit. All of them take about ten minutes.
"""

import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from fastcore.nbio import read_nb

ROOT = Path(__file__).parent.parent
PAGES = {
    "quickstart": "index",
    "files": "files",
    "vision": "vision",
    "audio": "audio",
    "video": "video",
    "records": "records",
    "show": "show",
    "huggingface": "huggingface",
    "ray": "streams",
    "torch": "migrating",
    "tensorflow": "streams",
}
HIDDEN = re.compile(r"^# ?\| (hide|export|default_exp)", re.MULTILINE)


def first_example(extra: str) -> tuple[str, str]:
    """The hidden code that writes the example's data, and the example."""
    cells = read_nb(ROOT / f"nbs/{PAGES[extra]}.ipynb").cells
    if extra == "ray":
        prose = "\n".join(cell.source for cell in cells)
        return "", re.findall(r"```python\n(import ray.*?)```", prose, re.DOTALL)[0]
    code = [cell.source for cell in cells if cell.cell_type == "code"]
    first = next(i for i, source in enumerate(code) if not HIDDEN.search(source))
    return "\n".join(source for source in code[:first] if "| hide" in source), code[first]


def python(*arguments: str | Path, cwd: Path = ROOT) -> None:
    subprocess.run([sys.executable, *arguments], cwd=cwd, check=True)


def check(extra: str, wheel: Path) -> None:
    setup, example = first_example(extra)
    with TemporaryDirectory() as name:
        folder = Path(name)
        if setup:
            keep = f"import shutil; shutil.copytree('data', {str(folder / 'data')!r})"
            python("-c", f"{setup}\n{keep}", cwd=ROOT / "nbs")
        (folder / "example.py").write_text(example, "utf-8")
        python("-m", "venv", "--without-pip", folder / "env")
        fresh = folder / "env/bin/python"
        pip = ["-m", "pip", "--python", str(fresh), "--quiet"]
        for source in (wheel.as_uri(), f"git+file://localhost{ROOT}"):
            print(f"== {extra}, from {source}", flush=True)
            python(*pip, "install", "--no-compile", f"jax-dataloader[{extra}] @ {source}")
            subprocess.run([fresh, "example.py"], cwd=folder, check=True)
            python(*pip, "uninstall", "--yes", "jax-dataloader")


def main() -> None:
    with TemporaryDirectory() as folder:
        python("-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, ".")
        for extra in sys.argv[1:] or PAGES:
            check(extra, next(Path(folder).glob("*.whl")))


if __name__ == "__main__":
    main()
