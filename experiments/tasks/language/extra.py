"""The guard around imports that a plain install lacks."""

import contextlib
from collections.abc import Iterator

from ...errors import UserError


@contextlib.contextmanager
def needing_the_extra(feature: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise UserError(f"{feature} need {error.name}: pip install 'scaled-training[language]'") from error
