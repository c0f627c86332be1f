"""Check the built manual: `python -m manual.site _docs`.

It fails on a link to a page or an anchor that isn't there, and on a search that finds no program.
"""

import json
import re
import sys
from collections.abc import Iterator
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

SEARCHES = ("forecasting", "RL", "Keras", "text files", "GPU")


class Page(HTMLParser):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.anchors: set[str] = set()
        self.links: set[str] = set()
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        for name, value in attrs:
            if value and name == "id":
                self.anchors.add(value)
            elif value and name in ("href", "src"):
                self.links.add(value)


def dead_links(site: Path) -> Iterator[str]:
    """Links to other sites aren't followed."""
    pages = {path: Page(path) for path in sorted(site.rglob("*.html"))}
    for path, page in pages.items():
        for link in sorted(page.links):
            url = urlsplit(link)
            if url.scheme or url.netloc:
                continue
            target = (path.parent / unquote(url.path)).resolve() if url.path else path
            anchors = pages[target].anchors if target in pages else ()
            if not target.exists() or (url.fragment and unquote(url.fragment) not in anchors):
                yield f"{path.relative_to(site)} has a dead link: {link}"


def fruitless_searches(site: Path) -> Iterator[str]:
    """A program is a section that imports the package, and so needs no earlier one."""
    sections = json.loads((site / "search.json").read_text("utf-8"))
    programs = [each for each in sections if "import jax_dataloader as jdl" in each["text"]]
    headings = [each["section"] or each["title"] for each in programs]
    for words in SEARCHES:
        if not any(re.search(rf"\b{words}\b", heading, re.IGNORECASE) for heading in headings):
            yield f"No section with a whole program has {words!r} in its heading."


def main() -> None:
    site = Path(sys.argv[1]).resolve()
    if faults := [*dead_links(site), *fruitless_searches(site)]:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
