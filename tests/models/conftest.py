import pytest
import torch

from ablate.training.device import use_precision


@pytest.fixture
def without_tf32():
    products, convolutions = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    use_precision(torch.device("cuda"), "fp32")
    yield
    torch.set_float32_matmul_precision(products)
    torch.backends.cudnn.allow_tf32 = convolutions
