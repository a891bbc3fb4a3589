"""Sphinx's settings. Build the manual with ``./with-venv sphinx-build -W docs build/site``."""

import os
import re
import sys
from pathlib import Path

import npgrad

sys.path.append(str(Path(__file__).parent))  # For gallery_pictures.py.
os.environ["TQDM_DISABLE"] = "1"  # Progress bars would fill the gallery's pages.

project, release = "npgrad", npgrad.__version__
extensions = [
    "myst_parser",
    "numpydoc",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx_gallery.gen_gallery",
]
html_theme, html_title = "furo", "npgrad"
html_show_copyright = False
templates_path = ["_templates"]
myst_heading_anchors = 4

default_role = "py:obj"
# A reference to one of npgrad's names has to resolve. Others are parameters, or other libraries'.
nitpicky, nitpick_ignore_regex = True, [("py:.*", r"(?!npgrad\.).*")]
autosummary_ignore_module_all = False
autodoc_typehints = "none"  # The docstrings give the types in words.
numpydoc_show_class_members = False
# All of numpydoc's checks, but for these: the summary may be on the first line and take two, a
# result may have a name, and the extended summary and "See Also" are optional.
numpydoc_validation_checks = {"all", "GL01", "SS06", "RT02", "ES01", "SA01"}
numpydoc_validation_overrides = {"PR01": ["^An array or a scalar"]}  # Array cannot be called.

sphinx_gallery_conf = {
    "examples_dirs": "../examples",
    "gallery_dirs": "gallery",
    "filename_pattern": r"\.py$",
    "image_scrapers": ["gallery_pictures.saved_pictures"],
    "within_subsection_order": "FileNameSortKey",
    "download_all_examples": False,
    "min_reported_time": 600,
    "write_computation_times": False,
}


def link_to_the_gallery(app, name, source):
    """Turn a page's links to scripts, which work in a checkout, into links to the gallery."""
    source[0] = re.sub(r"\.\./examples/([\w/]+)\.py\)", r"gallery/\1.rst)", source[0])


def setup(app):
    app.connect("source-read", link_to_the_gallery)
