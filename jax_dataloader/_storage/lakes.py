"""Refuse the folder of a Delta Lake, Iceberg or Hudi table.

Such a table keeps the files of its earlier versions, and only its log says which rows are current.
"""

from __future__ import annotations

import posixpath
import re
from contextlib import suppress
from functools import partial

from jax_dataloader._base.secrets import without_secrets
from jax_dataloader._storage.storage import File, Store

_MARKERS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", ".hoodie_partition_metadata": "Hudi"}
_ICEBERG_SUFFIXES = (".metadata.json", ".metadata.json.gz")
_ICEBERG_DATA = re.compile(r"\d{5}-\d+-[0-9a-f]{8}-")
_CURRENT_ROWS = {
    "Delta Lake": "deltalake.DeltaTable(path).to_pyarrow_table()",
    "Iceberg": "pyiceberg's table.scan().to_arrow()",
    "Hudi": "spark.read.format('hudi').load(path).toArrow()",
}


class Lakes:
    "The tables whose logs a walk has come across."

    def __init__(self) -> None:
        self.kinds: dict[str, str] = {}  # by the table's folder

    def notice(self, folder: str, name: str) -> None:
        if name in _MARKERS:
            self.kinds[folder] = _MARKERS[name]
        elif name.endswith(_ICEBERG_SUFFIXES) and folder.endswith("/metadata"):
            self.kinds[posixpath.dirname(folder)] = "Iceberg"

    def _look_above(self, store: Store, file: File) -> None:
        "The user may have named a partition of a table, or Iceberg's `data`."
        start = file.path.removesuffix(file.relative).rstrip("/")
        folder = re.sub(r"(/[^/=]+=[^/]*)+$", "", start)
        if folder != start and store.info(f"{folder}/_delta_log"):
            self.notice(folder, "_delta_log")
        worth_a_look = store.local or _ICEBERG_DATA.match(file.name)  # a request takes time
        if folder.endswith("/data") and worth_a_look:
            metadata = f"{posixpath.dirname(folder)}/metadata"
            for path in store.ask(partial(store.fs.ls, metadata, detail=False), metadata):
                self.notice(metadata, posixpath.basename(path))

    def refuse(self, store: Store, files: list[File]) -> None:
        "Raise if any of the files holds rows of a table."
        data = [file for file in files if file.path.endswith(".parquet")]
        if data:
            with suppress(OSError):  # what lies above may be absent, or not the user's to read
                self._look_above(store, data[0])
        for folder, kind in self.kinds.items():
            if any(file.path.startswith(f"{folder}/") for file in data):
                raise ValueError(
                    f"{without_secrets(store.address(folder))} belongs to a table of {kind}, whose "
                    "files also hold rows that were deleted or replaced. Pass the loader its current "
                    f"rows, such as {_CURRENT_ROWS[kind]}, or export them to Parquet. A list of "
                    "files is read as it is."
                )
