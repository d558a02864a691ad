"""Command-line flags made from the option classes. Values stay text here; the options validate them."""

import argparse
from collections.abc import Collection, Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

from anytune.errors import AnytuneError, suggestion
from anytune.options import MODALITIES, Options


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, with the flag that was probably meant."""

    def __init__(self, prog: str, description: str) -> None:
        self.flags: list[str] = []
        super().__init__(
            prog,
            description=description,
            usage="%(prog)s [options]",
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )

    def add_argument(self, *names: Any, **settings: Any) -> argparse.Action:
        self.flags += [name for name in names if name.startswith("--")]
        return super().add_argument(*names, **settings)

    def add_options(self, options: type[Options], only: Collection[str] | None = None) -> None:
        for name, field in options.model_fields.items():
            if only is not None and name not in only:
                continue
            text = (field.description or "").replace("%", "%%")
            if field.default not in (None, {}, []):
                text += f" (default: {str(field.default).lower()})"
            if get_origin(field.annotation) is dict:
                flags = [f"--{name}.{modality}" for modality in MODALITIES]
                for flag in flags:
                    self.add_argument(flag, metavar="X", help=text if flag == flags[0] else f"As {flags[0]}.")
            elif get_origin(field.annotation) is list:
                self.add_argument(f"--{name}", metavar="X", nargs="+", action="extend", help=text)
            elif field.annotation is bool:
                self.add_argument(f"--{name}", metavar="true|false", nargs="?", const="true", help=text)
            else:
                # torch.distributed.launch spells this one with a hyphen.
                aliases = ["--local-rank"] if name == "local_rank" else []
                self.add_argument(f"--{name}", *aliases, metavar=_choices(field.annotation) or "X", help=text)

    def values(self, arguments: Sequence[str]) -> dict[str, Any]:
        """Only what was given."""
        # Checked first, since argparse would report the missing flag and not its misspelling.
        for argument in arguments:
            flag = argument.partition("=")[0]
            if flag.startswith("--") and " " not in flag and flag not in (*self.flags, "--"):
                raise AnytuneError(f"unknown flag {flag}{suggestion(flag, self.flags) or f'; see {self.prog} --help'}")
        return vars(self.parse_args(arguments))

    def error(self, message: str) -> NoReturn:
        raise AnytuneError(f"{message}; see {self.prog} --help")


def _choices(annotation: Any) -> str:
    if get_origin(annotation) is Literal:
        return "|".join(get_args(annotation))
    return "".join(_choices(member) for member in get_args(annotation))
