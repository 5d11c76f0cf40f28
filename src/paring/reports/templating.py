"""Filling in the Jinja templates that a package keeps in its `templates` folder."""

import re

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

_PARAGRAPH = r"\S.*(?:\n *\S.*)*"  # lines with no empty one between them


def render(package: str, template: str, **values: object) -> str:
    """Fill in a template. Values are escaped if it is HTML. Using a name that has no value raises an error."""
    environment = Environment(
        loader=PackageLoader(package),
        autoescape=select_autoescape(),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=["jinja2.ext.do"],
    )
    return environment.get_template(template).render(values)


def paragraphs(template: str, **values: object) -> list[str]:
    """Fill in one of the reports' templates of prose, and return each paragraph as a single line.

    As in Markdown, an empty line ends a paragraph, and any other line break stands for a space.
    """
    text = render("paring.reports", template, **values)
    return [re.sub(r"\n *", " ", paragraph) for paragraph in re.findall(_PARAGRAPH, text)]
