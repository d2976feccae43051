"""Sphinx settings for ``make docs``."""

import cfsm_sklearn

project, release = "cfsm_sklearn", cfsm_sklearn.__version__
html_title, html_theme, html_show_copyright = project, "furo", False
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
autodoc_typehints = "none"
autodoc_member_order = "bysource"
smartquotes = False
html_static_path, html_css_files = ["tables.css"], ["tables.css"]
napoleon_use_rtype = False
