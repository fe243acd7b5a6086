import pytest

from support import hip as stand_in


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    return stand_in.build(tmp_path_factory.mktemp("hip"))


@pytest.fixture
def gpu(library):
    """A stand-in for HIP, with one `gfx942`."""
    with stand_in.installed(library, "gfx942:sramecc+:xnack-") as installed:
        yield installed
