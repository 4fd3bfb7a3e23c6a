"""Arguments and options that several commands take."""

import tomllib
from typing import Annotated, Any

import typer
from typer import Argument, Option

from cepmill import builtin


def complete_recipe(incomplete: str) -> list[str]:
    """Built-in recipes for the shell to offer. With none, the shell offers files."""
    return [name for name in builtin.recipe_files() if name.startswith(incomplete)]


RecipeArgument = Annotated[
    str,
    Argument(
        metavar="RECIPE",
        help="A built-in name, a TOML file or a fitted recipe.",
        autocompletion=complete_recipe,
    ),
]
CorpusArgument = Annotated[
    str,
    Argument(
        metavar="CORPUS",
        help="A folder of audio, one file, a Kaldi directory, a Lhotse manifest or a table.",
    ),
]
StoreArgument = Annotated[str, Argument(metavar="STORE", help="A store's path or URL.")]
StoreOption = Annotated[str, Option("--store", "-o", metavar="STORE", help="A path or a URL.")]
Name = Annotated[str | None, Option("--name", metavar="NAME", help="The run's name in the store.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object on standard output.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what an earlier call wrote there.")]

_RECIPE, _WORKERS, _READING = "Recipe", "Workers", "Reading the corpus"
Set = Annotated[
    list[str] | None,
    Option("--set", metavar="STEP.PARAM=VALUE", help="Change a value.", rich_help_panel=_RECIPE),
]
Sweep = Annotated[
    list[str] | None,
    Option("--sweep", metavar="STEP.PARAM=A,B", help="Run each value.", rich_help_panel=_RECIPE),
]
Corpora = Annotated[
    list[str] | None,
    Option("--corpus", metavar="NAME=PATH", help="A corpus to fit on.", rich_help_panel=_RECIPE),
]
To = Annotated[
    str | None, Option("--to", metavar="STEP", help="Stop at this step.", rich_help_panel=_RECIPE)
]
Compact = Annotated[
    bool, Option("--compact", help="Store outputs in steps of 1/32.", rich_help_panel=_RECIPE)
]
Jobs = Annotated[
    int | None,
    Option(
        "--jobs",
        "-j",
        metavar="N",
        min=1,
        help="Local processes. Default: every core, once the work is worth it.",
        rich_help_panel=_WORKERS,
    ),
]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="A dask scheduler.", rich_help_panel=_WORKERS)
]
AllowCommands = Annotated[
    bool,
    Option("--allow-commands", help="Run a manifest's shell commands.", rich_help_panel=_READING),
]
Channel = Annotated[
    int | None,
    Option(
        metavar="N", help="Take this channel, from 0, not the average.", rich_help_panel=_READING
    ),
]
RawRate = Annotated[
    int | None, Option(metavar="HZ", help="The rate of headerless files.", rich_help_panel=_READING)
]
RawEncoding = Annotated[
    str | None,
    Option(metavar="NAME", help="Their encoding: s16le, s16be, ulaw...", rich_help_panel=_READING),
]


def reading(
    allow_commands: bool, channel: int | None, raw_rate: int | None, raw_encoding: str | None
) -> dict[str, Any]:
    """The options for reading a corpus, as `load_corpus` names them."""
    return {
        "allow_commands": allow_commands,
        "channel": channel,
        "raw_rate_hz": raw_rate,
        "raw_encoding": raw_encoding,
    }


def changes_of(items: list[str] | None) -> dict[str, Any]:
    """What `--set` gives."""
    return {key: value_of(text) for key, text in pairs(items, "--set").items()}


def sweep_of(items: list[str] | None) -> dict[str, list[Any]]:
    """What `--sweep` gives."""
    return {key: values_of(text) for key, text in pairs(items, "--sweep").items()}


def pairs(items: list[str] | None, option: str) -> dict[str, str]:
    """`KEY=VALUE` items as a dict."""
    split = [item.partition("=") for item in items or ()]
    for key, equals, _ in split:
        if not equals:
            raise typer.BadParameter(f"{key!r} has no '='", param_hint=option)
    return {key.strip(): value.strip() for key, _, value in split}


def value_of(text: str) -> Any:
    """A value as TOML spells it. Words need no quotes."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        return text


def values_of(text: str) -> list[Any]:
    """Values separated by commas."""
    values = value_of(f"[{text}]")
    return values if isinstance(values, list) else [value_of(v.strip()) for v in text.split(",")]
