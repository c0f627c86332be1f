"""Requests that may succeed later are made again, with tenacity's backoff."""

from __future__ import annotations

import math
import re
import time
import warnings
from collections.abc import Callable
from typing import TypeVar, cast

from jax_dataloader._base.checks import require
from jax_dataloader._base.failures import http_status
from jax_dataloader._base.threads import pause

T = TypeVar("T")
_PASSING = re.compile(
    "Connect|Timeout|Payload|IncompleteRead|Streaming|Transport|EOFError|gaierror"
)
_WARN_EVERY = 600  # seconds


def may_pass(error: BaseException | None) -> bool:
    "Each client has types of its own, so they are told by their names. fsspec may have wrapped one."
    while isinstance(error, Exception):
        if any(_PASSING.search(kind.__name__) for kind in type(error).__mro__):
            return True
        status = http_status(error) or 0
        if status >= 400 and status != 401:  # a token may not have been renewed, for any cause
            return status >= 500 or status in (408, 429)
        error = error.__cause__
    return False


class Retries:
    "One dataset's patience."

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.warned = -math.inf

    def _warn(self, url: str, cause: str) -> None:
        if (now := time.monotonic()) > self.warned + _WARN_EVERY:
            self.warned = now
            warnings.warn(
                f"A request for {url} failed with {cause}. It and any others that fail will be made "
                f"again for up to retry_for={self.seconds:g} seconds.",
                stacklevel=2,
            )

    def __call__(
        self, request: Callable[[], T], url: str, describe: Callable[[Exception], str]
    ) -> T:
        try:
            return request()
        except Exception as error:
            if not (self.seconds and may_pass(error)):
                raise
            self._warn(url, describe(error))
        tenacity = require("tenacity", "files")
        retrying = tenacity.Retrying(
            sleep=pause,
            stop=tenacity.stop_after_delay(self.seconds),
            wait=tenacity.wait_random_exponential(0.1, min(10, self.seconds / 4)),
            retry=tenacity.retry_if_exception(may_pass),
            reraise=True,
        )
        return cast(T, retrying(request))
