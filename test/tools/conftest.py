import numpy as np
import pytest


@pytest.fixture(autouse=True)
def _always(in_empty_folder):
    pass


@pytest.fixture
def x():
    """An input for `model`, which is also in `x.npy`."""
    np.save("x.npy", array := np.random.default_rng(0).standard_normal((3, 8), np.float32))
    return array
