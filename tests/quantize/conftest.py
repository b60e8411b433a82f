import pytest

from lab.quantize.folder import quantize
from tests.support import save_tiny_model


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """Wide enough for whole groups."""
    sizes = {"hidden_size": 128, "intermediate_size": 192, "max_position_embeddings": 64}
    return save_tiny_model(tmp_path_factory.mktemp("source"), stored_as="bfloat16", **sizes)


@pytest.fixture(scope="session")
def quantized(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantized")
    quantize(str(source), folder, passages=16)
    return folder
