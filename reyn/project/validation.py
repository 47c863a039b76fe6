"""Checks a YAML tree against a pydantic model, and words each problem with its file and line."""

from collections.abc import Iterable
from typing import Annotated, Any, Generic, NamedTuple, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    StringConstraints,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import ErrorDetails

from reyn.errors import FileError
from reyn.project.yamlfile import Document, Location, Scalar, first_line, is_null, native, nearest, unknown

MAX_PROBLEMS = 100

AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
JsonObject = Annotated[dict[str, Any], BeforeValidator(native)]

_EXPECTED = {
    "missing": "is required; add it",
    "string_type": "must be text; quote it if it holds brackets or a colon",
    "string_too_short": "must not be empty",
    **dict.fromkeys(("model_type", "dict_type"), "must be a map of `key: value`"),
    **dict.fromkeys(("tuple_type", "list_type"), "must be a list, such as [a, b]"),
    **dict.fromkeys(("int_type", "int_parsing"), "must be a whole number, with no unit or commas"),
    **dict.fromkeys(("float_type", "float_parsing"), "must be a number such as 1.5, with no unit or commas"),
    **dict.fromkeys(("bool_type", "bool_parsing"), "must be true or false"),
}


class Refusal(ValueError):
    """Raised in a validator to point at one key."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.line = first_line(key)


class UnknownKey(NamedTuple):
    line: int | None
    message: str
    misspelt: bool  # so near to an absent key that it was surely meant as that one


class Section(BaseModel):
    """A map in a file. An empty one, or a key with no value, means the default."""

    model_config = ConfigDict(defer_build=True, allow_inf_nan=False, protected_namespaces=())

    @classmethod
    def reshape(cls, node: Any) -> Any:
        """Turns the other accepted spellings into the one that the fields describe."""
        return node

    @classmethod
    def valid_keys(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @classmethod
    def home_of(cls, key: str) -> str | None:
        """The dotted path of a key that is unknown here, if it belongs elsewhere in the file."""
        return None

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, node: Any, info: ValidationInfo) -> Any:
        node = cls.reshape({} if is_null(node) else node)
        if not isinstance(node, dict):
            return node
        valid = cls.valid_keys()
        found: list[UnknownKey] = info.context if info.context is not None else []
        for key in node:
            if key not in valid and len(found) < MAX_PROBLEMS:
                message = unknown("key", key, valid)
                if key.partition(".")[0] in valid:
                    message = f"unknown key {key[:100]!r}; nest it, as in {_nested(key[:100])}"
                elif (home := cls.home_of(key)) is not None:
                    message = f"unknown key {key!r} here; its place is {_nested(home)}"
                elif node[key] == "" and (key.isdigit() or " " in key):
                    message = (
                        f"stray {key[:100]!r}: inside {{...}} a comma ends a value; remove it, or use quotes"
                    )
                close = nearest(key, valid, 0.85)
                found.append(UnknownKey(first_line(key), message, close is not None and close not in node))
        return {key: value for key, value in node.items() if key in valid and not is_null(value)}


S = TypeVar("S", bound=Section)


class Checked(NamedTuple, Generic[S]):
    value: S | None
    errors: list[FileError]
    unknown_keys: list[UnknownKey]
    bad_keys: set[str]  # the section's own keys under which the errors lie


def check(model: type[S], document: Document, node: Any, at: Location = ()) -> Checked[S]:
    """Finds every problem of `node`, which stands at `at` in `document`."""
    unknown_keys: list[UnknownKey] = []
    try:
        return Checked(model.model_validate(node, context=unknown_keys), [], unknown_keys, set())
    except ValidationError as failure:
        details = failure.errors(include_url=False)
        errors = [_worded(detail, document, at) for detail in details[:MAX_PROBLEMS]]
        return Checked(None, errors, unknown_keys, {str(d["loc"][0]) for d in details if d["loc"]})


def validate(model: type[S], document: Document) -> S:
    """The whole document, or its first problem. An unknown key goes first: it often explains the rest."""
    checked = check(model, document, document.data)
    if checked.unknown_keys:
        raise FileError(document.path, checked.unknown_keys[0].line, checked.unknown_keys[0].message)
    if checked.value is None:
        raise checked.errors[0]
    return checked.value


def flatten(node: Any, groups: Iterable[str]) -> Any:
    """Rewrites `file: {write: x}` as `file.write: x`."""
    if not isinstance(node, dict):
        return node
    flat = dict(node)
    for group in groups:
        if is_null(node.get(group)):
            del flat[group]
        elif isinstance(node.get(group), dict):
            for key, value in flat.pop(group).items():
                dotted = Scalar.at(f"{group}.{key}", key.line)
                if dotted in flat:
                    raise Refusal(
                        key, f"key {str(dotted)!r} is repeated, once dotted and once nested; keep one"
                    )
                flat[dotted] = value
    return flat


def _nested(dotted: str) -> str:
    parts = dotted.split(".")
    return ": {".join(parts) + ": ..." + "}" * (len(parts) - 1)


def _worded(detail: ErrorDetails, document: Document, at: Location) -> FileError:
    location = (*at, *(part for part in detail["loc"] if part != "[key]"))
    name = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:100]}" for part in location)[1:]
    cause = detail.get("ctx", {}).get("error")
    line = cause.line if isinstance(cause, Refusal) else None
    if line is None and isinstance(detail["input"], Scalar):
        line = detail["input"].line
    if cause is not None:
        problem = f"{name}: {cause}" if name else str(cause)
    else:
        problem = f"{name} {_EXPECTED.get(detail['type'], detail['msg'].replace('Input should', 'must'))}"
    return FileError(document.path, line or document.line(*location), problem)
