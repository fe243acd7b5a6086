import pytest

torch = pytest.importorskip("torch", reason="`make pytorch` installs PyTorch")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield
