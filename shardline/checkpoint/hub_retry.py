"""Retrying a request that the Hugging Face Hub was too busy to answer."""

import logging
import random
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 360.0  # The Hub's rate limits reset every five minutes.
_BUSY = (408, 429, 500, 502, 503, 504)
_LONGEST_BACKOFF_SECONDS = 30.0

_Result = TypeVar("_Result")


def retrying(request: Callable[[], _Result], patience: float = PATIENCE_SECONDS) -> _Result:
    """Raises the last error rather than wait for over `patience` seconds in all."""
    backoff = 1.0
    while True:
        try:
            return request()
        except Exception as error:
            if (response := busy_response(error)) is None:
                raise
            # Jitter keeps a gang's ranks from asking together.
            wait = max(_retry_after(response.headers.get("Retry-After", "")), backoff) + random.random()
            if (patience := patience - wait) < 0:
                raise
            log.info("The Hub answered %d. Trying again in %.0f s.", response.status_code, wait)
        time.sleep(wait)
        backoff = min(2 * backoff, _LONGEST_BACKOFF_SECONDS)


def busy_response(error: BaseException | None) -> Any:
    """The 429 or 5xx response behind an error, or None. The client wraps some in errors of its own."""
    while error is not None:
        response = getattr(error, "response", None)
        if getattr(response, "status_code", None) in _BUSY:
            return response
        error = error.__cause__
    return None


def _retry_after(header: str) -> float:
    """It holds seconds or a date."""
    with suppress(ValueError):
        return int(header)
    with suppress(ValueError):
        return parsedate_to_datetime(header).timestamp() - time.time()
    return 0
