import pytest
import scipy.linalg  # noqa: F401 (its BLAS must be loaded to be limited)
import threadpoolctl


@pytest.fixture(autouse=True, scope="module")
def one_blas_thread():
    """On a busy machine, BLAS threads that wait for each other make small factorisations a hundred times slower."""
    with threadpoolctl.threadpool_limits(1):
        yield
