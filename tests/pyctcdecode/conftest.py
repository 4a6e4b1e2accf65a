import pytest


@pytest.fixture(scope="session")
def labels(data):
    return (data / "wav2vec2/tokens.txt").read_text().split()


@pytest.fixture(scope="session")
def arpa(data):
    return str(data / "lm/small.arpa")


@pytest.fixture(scope="session")
def speech(utterances):
    return utterances("wav2vec2", "dev-other")[0][:12]
