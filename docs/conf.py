"""The manual as a site: sphinx-build -W docs site"""

import dataclasses
import re

from pygments.lexers import TextLexer

import eadrm_dist
from eadrm_dist.option_types import describe_option

project = "eadrm_dist"
release = eadrm_dist.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = html_copy_source = False

myst_heading_anchors = 3
smartquotes = False  # it would turn the two hyphens of an option into a dash
default_role = "literal"  # docstrings mark code as Markdown does
autodoc_member_order = "bysource"
autodoc_typehints = "description"  # a parameter takes its type from the signature, unless its docstring gives one
autodoc_typehints_description_target = "documented"
python_use_unqualified_type_names = True
napoleon_use_rtype = False


def show_file_names(app, name, source):
    """Caption each fence that has a `title` with that file name."""
    source[0] = re.sub(r'^```(\w+) title="(.*)"$', r"```{code-block} \1\n:caption: \2", source[0], flags=re.MULTILINE)


def list_settings(app, object_type, name, documented_object, options, lines):
    """Append the fields of `Settings` to the `lines` of its docstring."""
    if documented_object is eadrm_dist.Settings:
        for field in dataclasses.fields(documented_object):
            lines.append(f":param {field.name}: {describe_option(field)} It must be {field.metadata['kind'].expected}.")


def setup(app):
    app.add_lexer("csv", TextLexer)
    app.connect("source-read", show_file_names)
    app.connect("autodoc-process-docstring", list_settings)
