import pytest

from eadrm_dist.models import MODELS


@pytest.fixture(params=MODELS)
def model(request):
    """Each registered model in turn, so that a new model is tested automatically."""
    return MODELS[request.param]
