import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    """Tests neither use nor fill the user's cache."""
    os.environ["TENSORBACKEND_CACHE_DIR"] = str(tmp_path_factory.mktemp("kernels"))
