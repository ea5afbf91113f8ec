import inspect
import pydoc
import subprocess
import sys

import pytest
import xarray as xr

import eadrm_dist as ed
from eadrm_dist.accessor import Accessor


def test_every_method_is_a_documented_function_of_the_dataset():
    accessor = xr.Dataset().eadrm
    names = [name for name in dir(accessor) if not name.startswith("_")]
    assert {"fit", "predict", "ec", "ic", "to_table", "plot", "report"} <= set(names)
    for name in names:
        method = getattr(accessor, name)
        assert method.__name__ == name
        assert method.__doc__
        assert not {"fitted", "screen"} & set(inspect.signature(method).parameters)
    assert "Select the best hits, best first" in pydoc.render_doc(Accessor)


def test_a_lazy_screen_stays_lazy():
    fitted = ed.simulate(40, chunks=20).eadrm.fit()
    assert fitted.eadrm.select(curve=[3, 30]).eadrm.predict([1.0]).chunks


@pytest.mark.parametrize("imports", ["eadrm_dist, xarray", "xarray, eadrm_dist"])
def test_the_accessor_is_there_in_either_order_without_the_plotting_libraries(imports):
    code = f"import sys, {imports}; xarray.Dataset().eadrm; assert not {{'matplotlib', 'bokeh'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", [None, "viability"])
def test_fit_accepts_a_data_array_of_responses(name):
    response = ed.simulate(20)["response"]
    xr.testing.assert_identical(ed.fit(response.rename(name)), ed.fit(response.to_dataset()))
