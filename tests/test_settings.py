import dataclasses
import inspect
from typing import Unpack, get_args, get_type_hints

import pytest

from eadrm_dist.cluster.options import ClusterKeywords, ClusterOptions
from eadrm_dist.option_types import ChoiceOption
from eadrm_dist.settings import SettingKeywords, Settings


@pytest.mark.parametrize(("option_set", "typed_dict"), [(Settings, SettingKeywords), (ClusterOptions, ClusterKeywords)])
def test_typed_keywords_match_the_declared_options(option_set, typed_dict):
    keywords = get_type_hints(typed_dict)
    assert set(keywords) == {field.name for field in dataclasses.fields(option_set)}
    for field in dataclasses.fields(option_set):
        if isinstance(option_type := field.metadata["kind"], ChoiceOption):
            hint = keywords[field.name]
            assert get_args(get_args(hint)[0] if field.default is None else hint) == option_type.options


def test_help_shows_each_setting_in_the_signature_and_before_the_examples():
    @Settings.document_keywords
    def fit(screen, *, name=None, **settings: Unpack[SettingKeywords]):
        """Fit.

        Examples
        --------
        >>> fit(screen)
        """

    parameters = inspect.signature(fit).parameters
    assert list(parameters) == ["screen", "name", *vars(Settings())]
    assert parameters["fdr"].default == 0.05
    assert fit.__doc__.startswith(
        "Fit.\n\nOther Parameters\n----------------\nmodels : one or more models, with different names\n"
    )
    assert "    The seed of the search. Default: 0.\n" in fit.__doc__
    assert fit.__doc__.endswith(".\n\nExamples\n--------\n>>> fit(screen)")


def test_spaces_separate_the_names_of_models_but_not_of_group_labels():
    settings = Settings(models="ll4 ll5, exp", group="cell line, assay")
    assert settings.models == ("ll4", "ll5", "exp")
    assert settings.group == ("cell line", "assay")
