"""The declaration, parsing and validation of options, shared by the Python API and the command line."""

import dataclasses
import difflib
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self, override

from eadrm_dist.errors import SettingsError


def make_unknown_name_error(description: str, name: object, valid_names: Iterable[str]) -> SettingsError:
    """Build the error for a `name` that is not in `valid_names`, with the closest match as a suggestion."""
    valid_names = list(valid_names)
    matches = difflib.get_close_matches(str(name).lower(), valid_names, n=1)
    hint = f" Did you mean {matches[0]!r}?" if matches else ""
    return SettingsError(f"Unknown {description} {name!r}.{hint} Choose from: {', '.join(valid_names)}.")


class OptionType:
    """The set of values that an option accepts."""

    metavar = "VALUE"
    expected = "a value"  # completes "NAME must be ..."
    repeatable = False

    def parse_value(self, value: Any) -> Any:
        """Normalise `value`, a Python object or command-line text. Raise ValueError if it is invalid."""
        raise NotImplementedError


@dataclass
class ChoiceOption(OptionType):
    """One of the strings in `options`."""

    options: tuple[str, ...]

    def __post_init__(self) -> None:
        self.metavar = f"[{'|'.join(self.options)}]"
        self.expected = f"one of {', '.join(self.options)}"

    @override
    def parse_value(self, value: Any) -> str:
        return self.options[self.options.index(value)]


@dataclass
class IntegerOption(OptionType):
    """An integer from `minimum` to `maximum`, inclusive."""

    minimum: int
    maximum: int
    metavar = "N"

    def __post_init__(self) -> None:
        self.expected = f"a whole number from {self.minimum:,} to {self.maximum:,}"

    @override
    def parse_value(self, value: Any) -> int:
        if not isinstance(value, str | Integral) or not self.minimum <= int(value) <= self.maximum:
            raise ValueError(value)
        return int(value)


@dataclass
class FloatOption(OptionType):
    """A number in an open interval."""

    expected: str = "a finite number"
    exclusive_minimum: float = -math.inf
    exclusive_maximum: float = math.inf
    metavar = "X"

    @override
    def parse_value(self, value: Any) -> float:
        if not self.exclusive_minimum < float(value) < self.exclusive_maximum:
            raise ValueError(value)
        return float(value)


class BooleanOption(OptionType):
    """A flag."""

    expected = "True or False"

    @override
    def parse_value(self, value: Any) -> bool:
        if value not in (True, False):
            raise ValueError(value)
        return bool(value)


class NameListOption(OptionType):
    """A non-empty list of names, without duplicates. In a string, commas separate them; a name may contain spaces."""

    metavar = "A,B,..."
    expected = "one or more names"

    @override
    def parse_value(self, value: Any) -> tuple[str, ...]:
        names = list(filter(None, map(str.strip, value.split(","))) if isinstance(value, str) else value)
        if not names or not all(isinstance(name, str) for name in names):
            raise ValueError(value)
        return tuple(dict.fromkeys(names))


@dataclass
class FloatPairOption(OptionType):
    """Two finite numbers."""

    expected: str = "two numbers"
    metavar = "X,Y"

    @override
    def parse_value(self, value: Any) -> tuple[float, float]:
        first, second = value.split(",") if isinstance(value, str) else value
        return FloatOption().parse_value(first), FloatOption().parse_value(second)


@dataclass
class PowerPairOption(FloatPairOption):
    """A negative and a positive number, which are returned in that order."""

    expected: str = "one negative and one positive number"

    @override
    def parse_value(self, value: Any) -> tuple[float, float]:
        negative, positive = sorted(super().parse_value(value))
        if not negative < 0 < positive:
            raise ValueError(value)
        return negative, positive


class RangeOption(OptionType):
    """A lower and an upper bound. An omitted bound becomes None, which selects the default bound."""

    metavar = "LOW:HIGH"
    expected = "(low, high) with low ≤ high"

    @override
    def parse_value(self, value: Any) -> tuple[float | None, float | None]:
        low, high = value.split(":") if isinstance(value, str) else value
        low, high = (None if bound in (None, "") else float(bound) for bound in (low, high))
        minimum = -math.inf if low is None else low
        maximum = math.inf if high is None else high
        if not minimum <= maximum or minimum == math.inf or maximum == -math.inf:
            raise ValueError(value)
        return low, high


@dataclass
class ParameterMappingOption(OptionType):
    """A mapping from parameter names to values of `value_type`, or `NAME=VALUE` strings."""

    value_type: OptionType
    repeatable = True

    def __post_init__(self) -> None:
        self.metavar = f"NAME={self.value_type.metavar}"
        self.expected = f"parameter names, each with {self.value_type.expected}"

    @override
    def parse_value(self, value: Any) -> dict[str, Any]:
        items = [value] if isinstance(value, str) else value
        pairs = items.items() if isinstance(items, Mapping) else (item.split("=") for item in items)
        return {name.strip(): self.value_type.parse_value(raw_value) for name, raw_value in sorted(pairs)}


POSITIVE_FLOAT = FloatOption("a positive number", exclusive_minimum=0)
FRACTION = FloatOption("a number between 0 and 1", exclusive_minimum=0, exclusive_maximum=1)


def parse_option(name: str, option_type: OptionType, value: Any) -> Any:
    """Parse `value` with `option_type`, or raise a SettingsError that states what the option `name` accepts."""
    try:
        return option_type.parse_value(value)
    except AttributeError, TypeError, ValueError:
        raise SettingsError(f"{name} must be {option_type.expected}, not {value!r}.") from None


def declare_option(
    default: Any, option_type: OptionType, description: str, *, hit_call_only: bool = False, heading: str = ""
) -> Any:
    """Declare a field of an `OptionSet`.

    Changing a `hit_call_only` option requires no refit. A `heading` starts a section of `--help`, which extends to
    the next heading.
    """
    metadata = {"kind": option_type, "meaning": description, "hit_call_only": hit_call_only, "heading": heading}
    if default == {}:
        return dataclasses.field(default_factory=dict, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def describe_option(field: dataclasses.Field[Any]) -> str:
    """Return the help text of an option: its description, followed by its default if it has one."""
    default = field.default
    description = field.metadata["meaning"]
    if default is False or default in (None, (), dataclasses.MISSING):
        return description
    return f"{description} Default: {','.join(map(str, default)) if isinstance(default, tuple) else default}."


@dataclass(frozen=True)
class OptionSet:
    """A dataclass whose fields are declared with `declare_option`, and parsed on construction."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            option_type = field.metadata["kind"]
            if value is None:
                value = {} if option_type.repeatable else field.default
            if value is not None:
                object.__setattr__(self, field.name, parse_option(field.name, option_type, value))

    @classmethod
    def from_keywords(cls, options: Mapping[str, Any]) -> Self:
        """Create an instance from a user's keyword arguments. An unknown name raises a SettingsError."""
        valid_names = [field.name for field in dataclasses.fields(cls)]
        for name in options.keys() - valid_names:
            raise make_unknown_name_error("setting", name, valid_names)
        return cls(**options)

    @classmethod
    def document_keywords[Function: Callable[..., object]](cls, function: Function) -> Function:
        """Expand the `**keywords` of `function` into these options, in its signature and its docstring."""
        signature = inspect.signature(function)
        explicit = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
        keywords = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
            for name, default in vars(cls()).items()
        ]
        vars(function)["__signature__"] = signature.replace(parameters=[*explicit, *keywords])
        entries = "".join(
            f"{field.name} : {field.metadata['kind'].expected}\n    {describe_option(field)}\n"
            for field in dataclasses.fields(cls)
        )
        body, examples_heading, examples = (inspect.getdoc(function) or "").partition("\n\nExamples\n")
        heading = "" if "Other Parameters" in body else "\nOther Parameters\n----------------\n"
        function.__doc__ = f"{body}\n{heading}{entries}{examples_heading[1:]}{examples}"
        return function
