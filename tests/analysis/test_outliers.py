import numpy as np
import pytest

import eadrm_dist as ed
from eadrm_dist.analysis.prediction import point_weights


@pytest.mark.parametrize("chunks", [None, 20])
def test_an_outlier_has_a_weight_near_zero(chunks):
    screen = ed.simulate(40, replicates=3, noise=0.01)
    screen.response[:, 2, 1] += 1
    screen.response[0, 0, 0] = np.nan
    screen = screen.transpose("replicate", "curve", "dose")
    weights = point_weights(ed.fit(screen.chunk(curve=chunks) if chunks else screen, loss="student")).compute()
    assert weights.dims == screen.response.dims
    assert (weights.isel(dose=2, replicate=1) < 0.01).all()
    assert ((weights < 0.01).sum(), weights.isnull().sum()) == (40, 1)


def test_point_weights_need_a_robust_loss():
    with pytest.raises(ed.InputError, match="loss="):
        point_weights(ed.fit(ed.simulate(3)))
