"""Sphinx settings. docs/development.md gives the command that builds the site."""

from pygments.lexers.special import TextLexer
from sphinx.application import Sphinx
from sphinx.highlighting import lexers

import hos_jax

project = "hos-jax"
release = hos_jax.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

# The source directory is the repository's root: relative links then work as on GitHub, and docs/search.md does not
# collide with Sphinx's own search page.
root_doc = "docs/index"
include_patterns = ["docs/**", "CHANGELOG.md", "CONTRIBUTING.md"]
exclude_patterns = [".*", "build", "data", "runs"]
html_extra_path = ["index.html"]  # Redirects to root_doc.

myst_heading_anchors = 3  # Gives headings the anchors that they have on GitHub.
default_role = "code"  # Docstrings mark code with single backticks.
lexers["csv"] = TextLexer()  # Pygments has no CSV lexer.

autodoc_default_options = {"members": True, "inherited-members": "tuple,dict,BaseException,Enum"}
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
napoleon_custom_sections = [("Attributes", "params_style")]
python_maximum_signature_line_length = 90
python_use_unqualified_type_names = True

# The theme uses system fonts and its own scripts, so a page makes no request to another host.
html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False
html_copy_source = False


def skip_tuple_field(_app: Sphinx, _type: str, _name: str, member: object, *_: object) -> bool | None:
    """Omits a NamedTuple's fields, which the class's docstring describes. None keeps autodoc's own decision."""
    return True if str(member.__doc__).startswith("Alias for field number") else None


def setup(app: Sphinx) -> None:
    app.connect("autodoc-skip-member", skip_tuple_field)
