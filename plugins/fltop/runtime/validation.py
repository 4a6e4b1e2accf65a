"""The logger, and argument checks that report the invalid value and the allowed range."""

import logging
import math
from contextlib import AbstractContextManager
from numbers import Integral, Real

logger = logging.getLogger("fltop")


class WarnOnError(AbstractContextManager[object]):
    """A context for checks of input that is probably a mistake, but that torchaudio accepts.

    If `enabled`, a ValueError is suppressed and logged as a warning, once for each message.

    Example:
        with WarnOnError(enabled=True):
            raise ValueError("the emissions are probabilities")
    """

    def __init__(self, enabled: bool = False) -> None:
        self.enabled = enabled
        self._logged_messages: dict[str, object] = {}

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if not (self.enabled and isinstance(error, ValueError)):
            return False
        sentinel = object()  # `setdefault` is atomic, so only one thread logs each message.
        if self._logged_messages.setdefault(str(error), sentinel) is sentinel:
            logger.warning("%s. Going on, as torchaudio would.", error)
        return True


RAISE_ON_ERROR = WarnOnError(enabled=False)


def check_count(name: str, value: object, maximum: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= maximum:
        bounds = "of at least 1" if maximum == math.inf else f"from 1 to {maximum:,}"
        raise ValueError(f"{name} must be a whole number {bounds}, not {value!r}")


def check_number(name: str, value: object, minimum: float, maximum: float) -> None:
    if not isinstance(value, Real) or not minimum <= float(value) <= maximum:
        raise ValueError(f"{name} must be a number from {minimum:g} to {maximum:g}, not {value!r}")
