"""A dataclass of options that is also a command line."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, NoReturn

from .files import UserError, out_of_memory


def setting(default: Any, help: str, **rule: Any) -> Any:
    """A field of a command's options.

    Its rule may give `low`, `high`, `choices`, a `paper` recipe's default, and a `heading` for --help.
    """
    return field(default=None, metadata={"default": default, "help": help, "low": 0, "high": 1e9, **rule})


@dataclass(kw_only=True)
class Options:
    """What every command takes. Each field is also a flag."""

    source: str = setting(MISSING, "a StyleGAN2 checkpoint: a file, a URL, or a name such as ffhq256")
    device: str = setting("auto", "cpu, cuda, cuda:N or mps; auto takes the best that there is")

    def __post_init__(self) -> None:
        for spec in fields(self):
            setattr(self, spec.name, checked(self, spec))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def checked(options: Options, spec: Any) -> Any:
    """A setting's value or its default, within its range, and of Python's own type so that any release can read it."""
    value, rule = getattr(options, spec.name), spec.metadata
    if value is None:
        value = rule.get(getattr(options, "recipe", "default"), rule["default"])
    if "choices" in rule and value not in rule["choices"]:
        raise UserError(f"{flag(spec.name)} must be one of {', '.join(map(str, rule['choices']))}, not {value}")
    if spec.type in (int, float, bool) and not (rule["low"] <= value <= rule["high"] and spec.type(value) == value):
        kind = f"{'a whole' if spec.type is int else 'a'} number from {rule['low']:,.10g} to {rule['high']:,.10g}"
        raise UserError(f"{flag(spec.name)} must be {kind}, not {value}")
    if value is MISSING:
        raise UserError(f"{flag(spec.name)} is required")
    return spec.type(value)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")


def parse(options: type[Options], arguments: list[str], prog: str | None = None) -> dict[str, Any]:
    """The values that the arguments give for a dataclass's fields."""
    parser = Parser(prog, description=options.__doc__, argument_default=argparse.SUPPRESS, allow_abbrev=False)
    add = parser.add_argument
    for spec in fields(options):
        name, rule, help = flag(spec.name), spec.metadata, spec.metadata["help"]
        if "heading" in rule:
            add = parser.add_argument_group(rule["heading"]).add_argument
        if rule["default"] not in (MISSING, ""):
            help += f" (default: {rule['default']}" + (f"; paper: {rule['paper']})" if "paper" in rule else ")")
        if spec.type == list[str]:
            add(spec.name, nargs="+", help=help)
        elif spec.type is bool:
            add(name, action=argparse.BooleanOptionalAction, help=help)
        else:
            choices = "|".join(map(str, rule.get("choices", ()))) or None
            add(name, type=spec.type, required=rule["default"] is MISSING, help=help, metavar=choices)
    return vars(parser.parse_args(arguments))


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except (UserError, OSError) as error:
        sys.exit("pir: " + "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(error)))
    except (MemoryError, RuntimeError) as error:
        if not out_of_memory(error):
            raise
        sys.exit("pir: out of memory; lower --batch when adapting, or use a smaller source or fewer pictures")
    except KeyboardInterrupt:
        sys.exit(130)
