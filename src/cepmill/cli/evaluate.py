"""`cepmill evaluate` and `cepmill experiment`."""

import json
import sys
import tomllib
from contextlib import redirect_stdout
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer
from typer import Argument, Option

from cepmill import builtin
from cepmill.cli import options as o
from cepmill.cli.text import printable, table
from cepmill.pipeline.errors import RecipeError, suggest

if TYPE_CHECKING:
    from cepmill.evaluation.outcome import Evaluation

FAILURES_SHOWN = 10


class Level(StrEnum):
    power = "power"
    active = "active"


def _condition(*names: str, **about: Any) -> Any:
    return Option(*names, rich_help_panel="Test conditions", **about)


def _recogniser(*names: str, **about: Any) -> Any:
    return Option(*names, rich_help_panel="Recogniser", **about)


Paths = list[str] | None
Tables = Annotated[
    Path, Option(metavar="FOLDER", file_okay=False, help="Where to write NAME.wer.csv and .json.")
]


def evaluate(
    recipes: Annotated[
        list[str],
        Argument(
            metavar="RECIPE...", help="The first is the baseline.", autocompletion=o.complete_recipe
        ),
    ],
    train: Annotated[str, Option(metavar="CORPUS", help="Transcribed speech to train on.")],
    test: Annotated[str, Option(metavar="CORPUS", help="Transcribed speech to score.")],
    store: o.StoreOption = "features.zarr",
    name: o.Name = None,
    tables: Tables = Path(),
    noise: Annotated[
        Paths, _condition(metavar="PATH", help="A noise, or a folder of them.")
    ] = None,
    snr: Annotated[Paths, _condition(metavar="DB,DB", help="Default: 20,15,10,5,0.")] = None,
    room: Annotated[
        Paths, _condition(metavar="PATH", help="An impulse response, a folder of them, or none.")
    ] = None,
    level: Annotated[
        Level, _condition(help="Set SNRs by whole-utterance power, or by P.56 through G.712.")
    ] = Level.power,
    train_noise: Annotated[
        Paths, _recogniser(metavar="PATH", help="Also train on a copy in these noises.")
    ] = None,
    dictionary: Annotated[
        str | None, _recogniser(metavar="FILE", help="Pronunciations. Default: whole-word models.")
    ] = None,
    language_model: Annotated[
        str | None, _recogniser(metavar="FILE", help="An ARPA unigram or bigram.")
    ] = None,
    lda: Annotated[bool, _recogniser("--lda", help="LDA and STC in place of deltas.")] = False,
    second_pass: Annotated[
        bool, _recogniser("--second-pass", help="Decode again after MLLR for each speaker.")
    ] = False,
    changes: o.Set = None,
    sweep: o.Sweep = None,
    corpora: o.Corpora = None,
    jobs: o.Jobs = None,
    scheduler: o.Scheduler = None,
    allow_commands: o.AllowCommands = False,
    channel: o.Channel = None,
    raw_rate: o.RawRate = None,
    raw_encoding: o.RawEncoding = None,
    as_json: o.Json = False,
) -> None:
    """Compare recipes by word errors, in each noise at each SNR."""
    from cepmill.evaluation import running

    with redirect_stdout(sys.stderr):  # what a user's stage prints must not spoil the JSON
        evaluation = running.evaluate(
            recipes,
            train,
            test,
            store,
            noise=noise or None,
            snr_db=_snrs(snr) or None,
            room=room or None,
            level=level.value,
            train_noise=train_noise or None,
            dictionary=dictionary,
            language_model=language_model,
            lda=lda,
            second_pass=second_pass,
            over=o.sweep_of(sweep),
            name=name,
            set=o.changes_of(changes),
            corpora=o.pairs(corpora, "--corpus"),
            jobs=jobs,
            client=scheduler,
            progress=True,
            reading=o.reading(allow_commands, channel, raw_rate, raw_encoding),
        )
    _show(evaluation, tables, sys.stderr if as_json else sys.stdout)
    if as_json:
        print(json.dumps(evaluation.document()))
    raise typer.Exit(1 if evaluation.failed else 0)


def _complete_experiment(incomplete: str) -> list[str]:
    return [name for name in builtin.experiment_files() if name.startswith(incomplete)]


def experiment(
    source: Annotated[
        str | None,
        Argument(
            metavar="[EXPERIMENT]",
            help="A built-in name or a TOML file. Without one, the built-in ones are listed.",
            autocompletion=_complete_experiment,
        ),
    ] = None,
    data: Annotated[
        str | None,
        Argument(help="The folder that its paths start from. Without one, its TOML is printed."),
    ] = None,
    store: o.StoreOption = "features.zarr",
    name: o.Name = None,
    tables: Tables = Path(),
    only: Annotated[Paths, Option(metavar="NAME", help="Run just this evaluation.")] = None,
    snr: Annotated[Paths, Option(metavar="DB,DB", help="Further SNRs to test at.")] = None,
    changes: o.Set = None,
    jobs: o.Jobs = None,
    scheduler: o.Scheduler = None,
    as_json: o.Json = False,
) -> None:
    """Run a paper's experiment, or your own: several evaluations declared in one file."""
    if source is None or data is None:
        _describe(source)
        return
    from cepmill.evaluation.experiment import Experiment

    done, out = {}, sys.stderr if as_json else sys.stdout
    with redirect_stdout(sys.stderr):
        for evaluation in Experiment.load(source).run(
            data,
            store,
            only=only or (),
            more_snrs_db=_snrs(snr),
            name=name,
            set=o.changes_of(changes),
            jobs=jobs,
            client=scheduler,
            progress=True,
        ):
            _show(evaluation, tables, out)
            done[evaluation.name] = evaluation
    if as_json:
        print(json.dumps({key: evaluation.document() for key, evaluation in done.items()}))
    raise typer.Exit(1 if any(evaluation.failed for evaluation in done.values()) else 0)


def _describe(name: str | None) -> None:
    texts = {stem: path.read_text("utf-8") for stem, path in builtin.experiment_files().items()}
    if name is None:
        rows = [[stem, tomllib.loads(text)["description"]] for stem, text in texts.items()]
        print(table(["experiment", "what it runs"], rows))
    elif name in texts:
        print(texts[name], end="")
    elif Path(name).is_file():
        raise typer.BadParameter("give the folder that its paths start from", param_hint="DATA")
    else:
        raise RecipeError(f"there is no built-in experiment {name!r}. {suggest(name, texts)}")


def _show(evaluation: "Evaluation", folder: Path, out: TextIO) -> None:
    title = printable(f"{evaluation.name}: trained on {evaluation.train}")
    print(title, evaluation, sep="\n", file=out, flush=True)
    lines = []
    if failed := evaluation.failed:
        lines.append(f"{len(failed):,} failed. In the test, their words count as deleted:")
    for failure in failed[:FAILURES_SHOWN]:
        corpus = f" of corpus {failure['corpus']}" if "corpus" in failure else ""
        lines.append("  {system}: {id}{0} at {step}: {reason}".format(corpus, **failure))
    if len(failed) > FAILURES_SHOWN:
        lines.append(f"  and {len(failed) - FAILURES_SHOWN:,} more; the JSON file lists them all")
    lines.append("Wrote {} and {}".format(*evaluation.write(folder)))
    print(*map(printable, lines), "", sep="\n", file=sys.stderr)


def _snrs(items: list[str] | None) -> list[float]:
    words = " ".join(items or ()).lower().replace("db", " ").replace(",", " ").split()
    try:
        return [float(word) for word in words if word != "clean"]
    except ValueError:
        raise typer.BadParameter("give numbers, such as 20,10,0", param_hint="--snr") from None
