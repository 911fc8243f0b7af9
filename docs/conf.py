"""Sphinx builds the reference. The manual's other pages are read as they are."""

import django
from django.conf import settings

# The throttles read their settings when their attributes are looked at.
settings.configure(RATELIMITLY={"CLIENT": "memory://", "ON_UNAVAILABLE": "local"})
django.setup()

project = "ratelimitly-core"
root_doc = "reference"
include_patterns = ["reference.md"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
default_role = "code"

autodoc_inherit_docstrings = False  # other libraries' refer to their own manuals
autoclass_content = "both"
autodoc_default_options = {
    "members": True,
    "undoc-members": True,
    "inherited-members": "object, BaseException, tuple, dict, str, Enum, RuleBasedStateMachine, "
    "BaseTransport, AsyncBaseTransport, HTTPAdapter, AppConfig, BaseThrottle",
    "member-order": "bysource",
}
napoleon_use_ivar = True
html_theme_options = {"nosidebar": True}
