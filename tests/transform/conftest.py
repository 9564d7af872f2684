import jax
import pytest


@pytest.fixture(autouse=True)
def quick_machine_code(request):
    """These programs are tiny and run once, so LLVM's optimizer is most of their time. XLA's own passes still run."""
    jax.config.update("jax_disable_most_optimizations", request.path.name != "test_compiled.py")
    yield
    jax.config.update("jax_disable_most_optimizations", False)
