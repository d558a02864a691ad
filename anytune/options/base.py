"""The base class of all options, and the groups in which `--help` and `anytune config` list them."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from anytune.errors import AnytuneError, listing, suggestion


class Group(StrEnum):
    MAIN = "main options"
    MODEL = "model"
    ENCODERS = "encoders and projectors"
    LORA = "LoRA"
    OUTPUTS = "media outputs"
    DATA = "data"
    OBJECTIVE = "preferences, rewards and distillation"
    OPTIMIZATION = "batches and optimization"
    MEMORY = "DeepSpeed and memory"
    VALIDATION = "validation and hooks"
    CHECKPOINTS = "checkpoints"
    LOGGING = "logging"
    CACHE = "feature cache"


def option(default: Any, group: Group = Group.MAIN, metavar: str = "N") -> Any:
    """Declares a field. The docstring below it is its help text. Booleans and choices need no `metavar`."""
    return Field(default, json_schema_extra={"group": group, "metavar": metavar})


class OpenKeys(tuple[str, ...]):
    """Annotates the key type of a dict option that takes custom keys as well as these."""


class Options(BaseModel):
    """A set of options that rejects unknown names and bad values with an `AnytuneError`."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True)

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            problems = [self._describe(problem) for problem in error.errors()]
            if len(problems) == 1:
                raise AnytuneError(problems[0]) from None
            raise AnytuneError(listing("bad options:", problems)) from None

    @classmethod
    def help_settings(cls, name: str) -> Any:
        """Returns the group and the metavar of an option, as a dict."""
        return cls.model_fields[name].json_schema_extra or option(None).json_schema_extra

    @classmethod
    def known_keys(cls, name: str) -> tuple[str, ...]:
        """Returns the keys that are declared for a dict option, such as the modalities for `encoders`."""
        keys = get_args(get_args(cls.model_fields[name].annotation)[0])
        return next((key for key in keys if isinstance(key, OpenKeys)), keys)

    @classmethod
    def _describe(cls, problem: Mapping[str, Any]) -> str:
        field = problem["loc"][0]
        name = ".".join(part for part in problem["loc"] if isinstance(part, str) and part != "[key]")
        if problem["type"] == "extra_forbidden":
            return f"unknown option {name}{suggestion(name, cls.model_fields)}"
        if problem["loc"][-1] == "[key]":
            return f"unknown option {name}{suggestion(name, [f'{field}.{key}' for key in cls.known_keys(field)])}"
        if problem["type"] == "dict_type":
            example = f"{name}.{next(iter(cls.known_keys(field)), 'NAME')}"
            return f"{name} holds named values, as in {example} (got {problem['input']!r})"
        requirement = problem["msg"].removeprefix("Value error, ").removeprefix("Input ").split(", unable to")[0]
        return f"{name} {requirement} (got {problem['input']!r})"
