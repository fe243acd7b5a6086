import pytest


@pytest.fixture(autouse=True)
def _always(in_empty_folder):
    pass
