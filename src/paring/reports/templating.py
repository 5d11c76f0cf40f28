"""Filling in the Jinja templates that a package keeps in its `templates` folder."""

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape


def render(package: str, template: str, **values: object) -> str:
    """Fill in a template. Values are escaped in an `.html` one, and a name that has no value is an error."""
    environment = Environment(
        loader=PackageLoader(package),
        autoescape=select_autoescape(),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=["jinja2.ext.do"],
    )
    return environment.get_template(template).render(values)
