import pytest

from tiny_models import save_letter_model, save_parakeet


@pytest.fixture(scope="session")
def tiny_wav2vec2(tmp_path_factory):
    return save_letter_model(tmp_path_factory.mktemp("wav2vec2"), initializer_range=3.0)


@pytest.fixture(scope="session")
def tiny_parakeet(tmp_path_factory):
    """Word pieces, blank last and 80 ms frames."""
    return save_parakeet(tmp_path_factory.mktemp("parakeet"))
