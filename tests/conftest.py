import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_limits


def pytest_runtest_setup(item):
    if item.get_closest_marker("numpy_2_pickles") and np.__version__.startswith("1."):
        pytest.skip("NumPy 1 cannot read what NumPy 2 has pickled")


@pytest.fixture(autouse=True, scope="session")
def one_thread():
    torch.set_num_threads(1)
    with threadpool_limits(1):
        yield
