"""---
title: Changelog
description: What to change when you upgrade, and which orders differ from an earlier release's.
---"""

# nbdev runs this in the repository's root when it builds the manual, and makes a page of what it prints.
from pathlib import Path

_title, _, changes = Path("CHANGELOG.md").read_text("utf-8").partition("\n")
print(changes)
