"""Option types and groups that several commands share, and the TOML file that can stand in for them."""

import difflib
import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from toolsoak.errors import UsageError
from toolsoak.text import parse_duration

if TYPE_CHECKING:
    from toolsoak.plan import Settings
    from toolsoak.target.access import Access

F = TypeVar("F", bound=Callable[..., Any])

MAX_LEVEL, MAX_LEVELS = 100_000, 200
_PATH_KEYS = ("out", "ca_file", "workload", "tokenizer")
_SECRET_FLAG = re.compile(r"((?:api[-_]?key|(?:hf|auth|access)[-_]token|password|secret)[= ]+)\S+", re.IGNORECASE)


def _parsed(name: str, parse: Callable[[Any], Any]) -> "click.ParamType[Any]":
    class Parsed(click.ParamType[Any]):
        def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
            try:
                return parse(value)
            except (ValueError, RecursionError) as error:
                self.fail(str(error), param, ctx)

    Parsed.name = name
    return Parsed()


def _positive_duration(value: Any) -> float:
    if not 0 < (seconds := parse_duration(str(value))) <= 86400 * 365:
        raise ValueError("it must be longer than zero, and a year at most")
    return seconds


def _levels(value: Any) -> list[int]:
    words = [str(word) for word in value] if isinstance(value, list) else re.split(r"[,\s]+", str(value).strip(" ,"))
    if not 0 < len(words) <= MAX_LEVELS or not all(
        w.isascii() and w.isdigit() and 0 < int(w) <= MAX_LEVEL for w in words
    ):
        raise ValueError(f"give up to {MAX_LEVELS} whole numbers from 1 to {MAX_LEVEL:,}, like 1,8,32")
    return [int(word) for word in words]


def _rate(value: Any) -> float:
    text = str(value).strip()
    try:
        rate = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        rate = math.nan
    if not 0 <= rate <= 1:
        raise ValueError(f"{text!r} is not a rate; write it like 0.005 or 0.5%")
    return rate


def _object(value: Any) -> dict[str, Any]:
    parsed = json.loads(value if isinstance(value, str) else json.dumps(value, default=str))
    if not isinstance(parsed, dict):
        raise ValueError('it must be a JSON object, like {"top_k": 20}')
    if ours := parsed.keys() & {"messages", "model", "stream", "tools"}:
        raise ValueError(f"it cannot set {ours.pop()}, which belongs to the workload")
    return parsed


def _pair(value: Any) -> tuple[str, str]:
    key, found, text = str(value).partition("=")
    if not found or not key.strip():
        raise ValueError("write it as KEY=VALUE")
    return key.strip(), _SECRET_FLAG.sub(r"\1[redacted]", text.strip())


DURATION = _parsed("duration", _positive_duration)
INTERVAL = _parsed("duration", lambda value: parse_duration(str(value)))
LEVELS, RATE, OBJECT, PAIR = (
    _parsed("list", _levels),
    _parsed("rate", _rate),
    _parsed("json", _object),
    _parsed("key=value", _pair),
)
LEVEL, PORT, COUNT = click.IntRange(1, MAX_LEVEL), click.IntRange(0, 65535), click.IntRange(1, 10**9)
SEED, PATH = click.IntRange(0, 2**63 - 1), click.Path(path_type=Path)


def group(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def _read_config(ctx: click.Context, _: click.Parameter, path: Path | None) -> None:
    import tomllib

    if path is None:
        return
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not TOML: {error}") from None
    known = {one.opts[0].removeprefix("--"): one for one in ctx.command.params if isinstance(one, click.Option)}
    known.pop("config")
    ctx.default_map = {}
    for key, value in table.items():
        if (option := known.get(key.replace("_", "-"))) is None:
            close = difflib.get_close_matches(key.replace("_", "-"), known, n=1)
            hint = f"did you mean {close[0]}?" if close else "keys are the options' names, outside any [table]"
            raise UsageError(f"{path}: unknown key {key!r}; {hint}")
        if option.name in ctx.default_map:
            raise UsageError(f"{path}: {key!r} is given twice")
        ctx.default_map[str(option.name)] = _config_value(path, key, option, value)


def _config_value(path: Path, key: str, option: click.Option, value: Any) -> Any:
    if option.type in (LEVELS, OBJECT):
        return value
    if option.multiple and isinstance(value, dict):
        value = [f"{name}={text}" for name, text in value.items()]
    values = value if option.multiple and isinstance(value, list) else [value]
    if any(isinstance(one, list | dict) for one in values):
        raise UsageError(f"{path}: {key!r} must be a single value")
    texts = [str(one) for one in values]
    if option.name in _PATH_KEYS:  # relative to the file, wherever the command is run
        from toolsoak.workload.presets import PRESETS

        beside = [Path(text) if option.name == "workload" and text in PRESETS else path.parent / text for text in texts]
        texts = [
            str(near) if near.exists() or option.name == "out" else text
            for text, near in zip(texts, beside, strict=True)
        ]
    return texts if option.multiple else texts[0]


CONFIG = click.option(
    "--config", type=PATH, is_eager=True, expose_value=False, callback=_read_config,
    help="A TOML file with any of these options. Flags win.",
)  # fmt: skip
OUT = click.option("--out", type=PATH, metavar="DIR", help="The run folder. [default: a new one under runs/]")
HEADER = click.option("--header", "headers", multiple=True, metavar="NAME=VALUE", help="A header to send. Repeatable.")
METADATA = click.option("--metadata", multiple=True, type=PAIR, help="Recorded for compare and bundle, like quant=fp8.")
ACCESS = group(
    click.option("--api-key-env", metavar="VAR", help="The variable that holds the API key. No other is read."),
    HEADER,
    click.option("--ca-file", type=PATH, metavar="PEM", help="A CA to trust beside the system's."),
)
ENGINE = group(
    click.option("--model", help="[default: the one that the server lists]"),
    ACCESS,
    click.option("--timeout", type=DURATION, help="Longest wait for the next event. [default: 300s]"),
    click.option("--raw/--no-raw", default=None, help="Check the raw DSML where the server offers it. [default: on]"),
    click.option("--tokenizer", metavar="FILE|NAME", help="Decode raw text locally instead of through /detokenize."),
    click.option("--extra-body", type=OBJECT, help="Merged into every request."),
    click.option("--seed", type=SEED, metavar="N", help="Seeds the workload, not the server. [default: 0]"),
    click.option(
        "--workers",
        type=click.IntRange(0, 256),
        metavar="N",
        help="Local worker processes. [default: 1 for each 1,024 streams]",
    ),
    click.option(
        "--expect-workers", type=click.IntRange(1, 10_000), metavar="N", help="Wait for this many remote workers."
    ),
    click.option("--master-bind-host", metavar="HOST", help="Where workers reach the master. [default: 127.0.0.1]"),
    click.option("--master-port", type=PORT, metavar="PORT", help="[default: 5557 with --expect-workers, else any]"),
    click.option("--metrics-port", type=PORT, metavar="PORT", help="Prometheus endpoint; 0 for none. [default: 9464]"),
    click.option("--metrics-host", metavar="HOST", help="[default: 127.0.0.1]"),
    METADATA,
    OUT,
    CONFIG,
)


def settle(options: dict[str, Any], base: "Settings | None" = None) -> "tuple[Settings, Access]":
    """The settings that these options give on top of `base`, and the secrets among them."""
    import msgspec

    from toolsoak.plan import Settings
    from toolsoak.target.access import resolve

    given = {key: value for key, value in options.items() if value not in (None, ())}
    headers = given.pop("headers", ())
    if ca_file := given.pop("ca_file", None):
        try:
            given["ca_pem"] = "".join(
                re.findall(
                    r"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----\n?",
                    ca_file.read_text("latin-1"),
                    re.DOTALL,
                )
            )
        except OSError as error:
            raise UsageError(f"cannot read --ca-file {ca_file}: {error.strerror}") from None
        if not given["ca_pem"]:
            raise UsageError(f"--ca-file {ca_file} holds no PEM certificate")
    given = {
        key: dict(value) if key == "metadata" else list(value) if isinstance(value, tuple) else value
        for key, value in given.items()
    }
    settings = msgspec.structs.replace(base or Settings(), **given)
    return settings, resolve(settings, headers)
