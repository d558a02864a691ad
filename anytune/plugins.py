"""Custom classes, named in options as file.py:Class, as module:Class, or by an entry point."""

import importlib
import importlib.util
import inspect
import re
import sys
import zlib
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from anytune.errors import AnytuneError, first_line, suggestion


def is_plugin(name: str, kind: str) -> bool:
    """Whether `name` is code, and not a folder or a hub model. `kind` is model, encoder, projector or decoder."""
    return bool(re.fullmatch(r"(.+\.py|[\w.]+):[^\W\d]\w*", name)) or ("/" not in name and name in installed(kind))


@cache
def installed(kind: str) -> dict[str, str]:
    """Returns the entry points of the group anytune.KINDs, each as module:Class."""
    from importlib.metadata import entry_points

    return {point.name: f"{point.module}:{point.attr}" for point in entry_points(group=f"anytune.{kind}s")}


def load_plugin(name: str, kind: str, option: str, *methods: str) -> Any:
    """Loads a class, and checks that it has all of `methods`."""
    plugin = load_class(name if ":" in name else installed(kind)[name], option)
    for method in methods:
        if not callable(getattr(plugin, method, None)):
            raise AnytuneError(f"{option}: {name} has no method {method}; it needs {', '.join(methods)}")
    return plugin


def code_digest(plugin: Any) -> int:
    """Returns a checksum of the file that defines a class."""
    file = getattr(sys.modules[plugin.__module__], "__file__", None)
    return zlib.crc32(Path(file).read_bytes()) if file else 0


def load_class(reference: str, option: str, kind: str = "class") -> Any:
    source, _, name = reference.rpartition(":")
    if not source:
        raise AnytuneError(f"{option}: write {reference} as file.py:Class or module:Class")
    try:
        module = _import_file(Path(source).expanduser()) if source.endswith(".py") else importlib.import_module(source)
    except (ImportError, OSError, SyntaxError) as error:
        raise AnytuneError(f"{option}: cannot load {source}: {first_line(error)}") from error
    if not callable(getattr(module, name, None)):
        raise AnytuneError(f"{option}: {source} has no {kind} {name}{suggestion(name, vars(module))}")
    return getattr(module, name)


def _import_file(path: Path) -> ModuleType:
    name = f"{path.stem}_{zlib.crc32(path.read_bytes() + bytes(path.resolve())):x}"  # unique, to shadow no module
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def keywords_of(target: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(target).parameters)


def construct(target: Callable[..., Any], option: str, *positional: Any, keywords: Mapping[str, Any]) -> Any:
    """Calls `target`. If it rejects the `keywords`, the error names the `option` that they came from."""
    parameters = inspect.signature(target).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        known = list(parameters)[len(positional) :]
        unknown = min(keywords.keys() - known, default=None)
        if unknown is not None:
            hint = suggestion(unknown, known) or f"; it takes {', '.join(known) or 'none'}"
            raise AnytuneError(f"{option}: {target.__name__} has no argument {unknown}{hint}")
    try:
        return target(*positional, **keywords)
    except (TypeError, ValueError) as error:
        problem = f"{option}: {target.__name__} refuses its arguments: {first_line(error)}"
        for name, value in keywords.items():
            if isinstance(value, str) and "," in value:
                problem += f"; {name} is text, and a list is written [1, 2]"
        raise AnytuneError(problem) from error
