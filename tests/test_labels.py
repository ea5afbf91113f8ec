"""Label lookup, factorisation and renaming."""

import numpy as np
import pytest
import xarray as xr

import eadrm_dist as ed
from eadrm_dist.core.labels import add_input_suffix, factorise_combinations, factorise_label, get_label_variable


def test_codes_index_the_sorted_values_and_broadcast_in_c_order():
    codes, values = factorise_label(xr.Variable("line", ["b", "a", "b"]), {"drug": 2, "line": 3})
    assert values.tolist() == ["a", "b"]
    assert codes.tolist() == [1, 0, 1, 1, 0, 1]


@pytest.mark.parametrize("label", [["b", "", "a"], np.array(["b", None, "a"], object), [2.0, np.nan, 1.0]])
def test_a_missing_value_is_skipped_only_on_request(label):
    variable = xr.Variable("curve", label)
    assert factorise_label(variable, {"curve": 3}, skip_missing=True)[0].tolist() == [1, -1, 0]
    assert sorted(factorise_label(variable, {"curve": 3})[0]) == [0, 1, 2]


def test_combinations_are_numbered_by_first_appearance():
    indices, first_rows = factorise_combinations([np.array([1, 0, 1, 1]), np.array([0, 0, 0, 1])])
    assert indices.tolist() == [0, 1, 0, 2]
    assert first_rows.tolist() == [0, 1, 3]


def test_a_dimension_without_coordinate_is_a_label_but_a_point_variable_is_not():
    screen = ed.simulate(3)
    assert get_label_variable(screen, "curve", ["curve"]).values.tolist() == [0, 1, 2]
    with pytest.raises(ed.InputError, match="Unknown label 'dose'"):
        get_label_variable(screen, "dose", ["curve"])


@pytest.mark.parametrize(("name", "expected"), [("line", "line"), ("auc", "auc_input_input")])
def test_the_input_suffix_is_repeated_until_the_name_is_free(name, expected):
    assert add_input_suffix(name, {"auc", "auc_input"}.__contains__) == expected
