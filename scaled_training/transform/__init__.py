"""The graph transform: four passes, `trace`, `label`, `plan` and `emit`. Each imports only earlier ones."""

import os

from jax.extend import source_info_util

from .. import core

# So that errors and reports name the user's line, not ours.
for _folder in ("core", "nn", "nnx", "optim", "reporting", "transform"):
    source_info_util.register_exclusion(os.path.join(os.path.dirname(core.__path__[0]), _folder, ""))
