"""The declaration of an option: a dataclass field that is annotated as `Annotated[type, Option(...)]`.

That one declaration gives the Python keyword, its entry in the API reference, and the command-line flag.
"""

import dataclasses
import inspect
from functools import cache
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints


@dataclasses.dataclass(frozen=True)
class Option:
    """The documentation of an option, and how the command line takes it."""

    help: str
    metavar: str | None = None
    cli_type: Any = str  # the type that the command line parses, or None for an option that only Python has
    python_help: str = ""  # appended to `help` in the docstring, for values that only Python can pass
    flag: str | None = None  # by default, the field's name with dashes
    is_positional: bool = False  # on the command line
    value_pattern: str | None = None  # matches the values that messages write after the flag, unless the type does


class Declaration(NamedTuple):
    """One field of an options dataclass."""

    name: str
    type: Any
    option: Option
    default: Any  # `inspect.Parameter.empty` if the option is required
    is_keyword_only: bool

    @property
    def flag(self) -> str:
        """The option's name on the command line and in the source of messages."""
        return self.option.flag or f"--{self.name.replace('_', '-')}"


@cache
def get_declarations(options_type: Any) -> list[Declaration]:
    """Return the options of `options_type`: first its own, then those of each base class in turn."""
    fields = {field.name: field for field in dataclasses.fields(options_type)}
    type_hints = get_type_hints(options_type, include_extras=True)
    names = [name for base in options_type.__mro__ for name in inspect.get_annotations(base) if name in fields]
    declarations = []
    for name in names:
        if get_origin(type_hints[name]) is not Annotated:
            continue
        field = fields[name]
        field_type, option = get_args(type_hints[name])
        default = inspect.Parameter.empty if field.default is dataclasses.MISSING else field.default
        declarations.append(Declaration(name, field_type, option, default, bool(field.kw_only)))
    return declarations
