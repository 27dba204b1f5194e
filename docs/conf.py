"""Sphinx's settings. The pages are Markdown, so they also read well in the repository."""

import inspect

from sphinx.util.inspect import stringify_signature

project = html_title = "sb3-constraints"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.viewcode", "sphinx_copybutton"]
myst_heading_anchors = 4

autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"
autodoc_preserve_defaults = True
autodoc_inherit_docstrings = False
toc_object_entries_show_parents = "hide"

html_theme = "sphinx_rtd_theme"
html_theme_options = {"navigation_depth": 2}
html_static_path = ["static"]
html_css_files = ["site.css"]
html_show_copyright = html_show_sourcelink = False


def learner_signature(app, what, name, obj, options, signature, returns):
    """Sphinx would show that of ``__new__``, which only checks the names of the arguments."""
    if what == "class" and signature == "(*args, **kwargs)":
        own = inspect.signature(obj.__init__)
        own = own.replace(parameters=list(own.parameters.values())[1:])
        return stringify_signature(own, show_annotation=False, show_return_annotation=False), None
    return None


def setup(app):
    app.connect("autodoc-process-signature", learner_signature)
