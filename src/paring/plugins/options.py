"""Declaring the options of a method or a task, and checking values against a schema.

The options are declared once. The config's schema, the keywords in Python and the docs are derived from them.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import MISSING, Field, dataclass, field, fields, replace
from functools import cache
from typing import Any, ClassVar, Self, dataclass_transform, get_type_hints

import pydantic
from pydantic import BaseModel, ConfigDict, ValidationError, create_model

from paring.errors import ParingError, not_among
from paring.plugins.values import Section
from paring.system.files import PlainData

Schema = type[BaseModel]
"""The pydantic model that checks a section of the config, or a call's keywords."""


def option(default: Any = MISSING, *, doc: str = "", config: bool = True, keyword: Any = None) -> Any:
    """Declare a field of `Options`. Without a `default` it is required, and `doc` is its text in the docs.

    With `config=False` the option is a keyword in Python only, and no key of the config. `keyword` is a wider type that
    the option accepts when it is passed in Python.
    """
    return field(default=default, metadata={"doc": doc, "config": config, "keyword": keyword})


@dataclass_transform(frozen_default=True, kw_only_default=True)
@dataclass(frozen=True, kw_only=True)
class Options:
    """The base of each method's options. A subclass becomes a frozen dataclass, and declares its fields with `option`.

    The defaults of those fields hold for calls in Python. A file in `conf/` may set other defaults for the config.
    """

    goals: ClassVar[tuple[str, ...]] = ()
    """The keys that are alternative ways to say how far to compress. Exactly one of them must be given."""
    usual_goal: ClassVar[float | None] = None
    """The value of the first goal in a config that gives none."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)

    def check(self, at: str, epochs: int | None) -> None:
        """Refuse values that cannot go together.

        For a config, `at` is the prefix of the keys in a message, such as "prune.", and `epochs` is the length of the
        training. For keywords in Python, `at` is empty and `epochs` is None.
        """
        given = [f"{at}{goal}" for goal in self.goals if getattr(self, goal) is not None]
        if len(given) > 1:
            raise ParingError(f"{' and '.join(given)} cannot be used together; set all but one to null")
        if self.goals and not given:
            raise ParingError(f"give exactly one of {', '.join(self.goals)}")

    def changed(self, name: str, value: Any) -> Self:
        return replace(self, **{name: value})

    @classmethod
    def keys(cls) -> dict[str, "Field[Any]"]:
        """Return the fields that are keys of the config, by those keys. The field `target` has the key `_target_`."""
        in_config = (entry for entry in fields(cls) if entry.metadata.get("config", True))
        return {"_target_" if entry.name == "target" else entry.name: entry for entry in in_config}

    @classmethod
    def defaults(cls) -> PlainData:
        """Return the defaults as plain data. A key with no default is null."""
        values = {key: None if entry.default is MISSING else entry.default for key, entry in cls.keys().items()}
        return {key: list(value) if isinstance(value, tuple) else value for key, value in values.items()}

    @classmethod
    def keywords_from(cls, section: Mapping[str, Any]) -> dict[str, Any]:
        """Turn a checked section of the config into keywords for this class.

        Keys that the class does not declare are gathered under `arguments`, for the user's `_target_`.
        """
        keys = cls.keys()
        keywords = {entry.name: section[key] for key, entry in keys.items()}
        others = {key: value for key, value in section.items() if key not in keys and key != "kind"}
        if others:
            keywords["arguments"] = others
        return keywords

    @classmethod
    def from_keywords(cls, owner: str, keywords: Mapping[str, Any]) -> Self:
        """Return the checked options. `owner` is the class or function that messages name."""
        schema = _keyword_schema(cls)  # type: ignore[arg-type]  # mypy takes the instances' hash for the class's
        # Keywords have no prefix in messages, and the length of the training is unknown.
        options = cls(**dict(checked("", schema, keywords, owner)))
        options.check("", None)
        return options


def strict_schema(name: str, types: Mapping[str, object]) -> Schema:
    """Return the model of a config section that has these keys. One with a `_target_` takes any further keys."""
    declared: dict[str, Any] = {
        # pydantic allows no field name that starts with an underscore, so `_target_` is only the field's alias.
        "target" if key == "_target_" else key: (kind, pydantic.Field(alias=key))
        for key, kind in types.items()
    }
    config = Section.model_config | ConfigDict(extra="allow" if "_target_" in types else "forbid")
    return create_model(name, __config__=config, **declared)


@cache
def schema_of(options: type[Options]) -> Schema:
    """Return the model of the config section that a class of `Options` declares."""
    types = get_type_hints(options, include_extras=True)
    return strict_schema(options.__name__, {"kind": str} | {key: types[f.name] for key, f in options.keys().items()})


@cache
def _keyword_schema(options: type[Options]) -> Schema:
    """Return the model of the options as Python's keywords, which may be tuples, paths and objects."""
    types = get_type_hints(options, include_extras=True)
    declared: dict[str, Any] = {
        # Each value is (type, default), and pydantic takes a default of `...` to mean that the field is required.
        f.name: (f.metadata.get("keyword") or types[f.name], ... if f.default is MISSING else f.default)
        for f in fields(options)
    }
    lax = ConfigDict(extra="forbid", arbitrary_types_allowed=True, allow_inf_nan=False)
    return create_model(options.__name__, __config__=lax, **declared)


def checked(
    prefix: str,
    schema: Schema,
    values: Mapping[str, Any],
    owner: str,
    *,
    neighbours: Collection[str] = (),
    hint: Callable[[str], str] = lambda key: "",
) -> BaseModel:
    """Validate the values, or raise an error that names the first wrong key and says what is valid for it.

    The other arguments shape the message. `prefix` goes before the key, and `owner` names what the key belongs to. For
    an unknown key, `neighbours` are further keys to suggest, and `hint(key)` returns text to add.
    """
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problems = error.errors()
    first = problems[0]
    key = str(first["loc"][0])  # "loc" is the path to the wrong value, which begins with its key
    if first["type"] in ("extra_forbidden", "invalid_key"):
        valid = [*(name for name in schema.model_fields if name != "kind"), *neighbours]
        raise ParingError(not_among(f"{prefix}{key} is not a key of {owner}{hint(key)}", key, valid))
    value = values.get(key)
    if value is None:
        raise ParingError(f"{owner} needs a value for {prefix}{key}")
    # A union gives one problem for each of its types, such as "should be a valid integer". Repeats are dropped.
    expectations = dict.fromkeys(
        entry["msg"].removeprefix("Input ").removeprefix("Value error, ")
        for entry in problems
        if entry["loc"][0] == key
    )
    is_whole_value = first["input"] is value or first["input"] == value
    wrong_part = "" if is_whole_value else f" {first['input']!r}"  # such as one item of a list
    raise ParingError(f"{prefix}{key}={value!r}:{wrong_part} {', or '.join(expectations)}")
