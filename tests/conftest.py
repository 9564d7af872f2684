import gc
import os

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from scaled_training.transform.compat import RUN_ONCE

jax.config.update("jax_num_cpu_devices", 4)

# Together these save a fifth of the time. Tracing makes many objects, and each operation would record pytest's stack.
gc.set_threshold(50_000, 20, 100)
jax.config.update("jax_traceback_in_locations_limit", 0)
ONE_LLVM_MODULE = {"xla_cpu_parallel_codegen_split_count": 1}

# With those of tests/core, these judge the values that machine code gives.
NUMERICS = {f"test_{name}" for name in ("compiled", "fp8", "integers", "keeping", "moments", "ragged", "rows")}


def pytest_addoption(parser):
    parser.addoption("--optimize", action="store_true", help="make machine code as XLA does for users")


def pytest_configure(config):
    """The programs are tiny, so making good machine code would be most of their time. XLA's own passes still run."""
    options = ONE_LLVM_MODULE if config.getoption("--optimize") else ONE_LLVM_MODULE | RUN_ONCE
    flags = [f"--{name}={str(value).lower()}" for name, value in options.items()]
    os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")]).strip()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "core" or item.path.stem in NUMERICS:
            item.add_marker("numerics")


@pytest.fixture(scope="session", autouse=True)
def compile_cache(tmp_path_factory):
    """Many tests compile what another has compiled. Each worker starts empty, as JAX's writes are not atomic."""
    folder = tmp_path_factory.mktemp("compiled")
    settings = {"jax_compilation_cache_dir": str(folder), "jax_persistent_cache_min_compile_time_secs": 0.0}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            jax.config.update(name, value)
            patch.setenv(name.upper(), str(value))  # for the processes that tests start
        compilation_cache.reset_cache()
        yield folder
