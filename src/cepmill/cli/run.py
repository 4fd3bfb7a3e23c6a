"""`cepmill run` and `cepmill plan`."""

import json
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout

import typer

from cepmill.cli import options as o
from cepmill.pipeline.nursery import head_start


def _command(dry: bool) -> Callable[..., None]:
    def command(
        context: typer.Context,
        recipe: o.RecipeArgument,
        corpus: o.CorpusArgument,
        store: o.StoreOption = "features.zarr",
        name: o.Name = None,
        changes: o.Set = None,
        sweep: o.Sweep = None,
        corpora: o.Corpora = None,
        to: o.To = None,
        compact: o.Compact = False,
        jobs: o.Jobs = None,
        scheduler: o.Scheduler = None,
        allow_commands: o.AllowCommands = False,
        channel: o.Channel = None,
        raw_rate: o.RawRate = None,
        raw_encoding: o.RawEncoding = None,
        as_json: o.Json = False,
    ) -> None:
        began = time.monotonic()
        context.with_resource(head_start(None if dry else jobs))  # workers import while we do
        from cepmill import api
        from cepmill.cli import summary

        options: api.Options = {
            "name": name,
            "set": o.changes_of(changes),
            "to": to,
            "compact": compact,
            "corpora": o.pairs(corpora, "--corpus"),
            "jobs": jobs,
            "client": scheduler,
            "progress": True,
            "reading": o.reading(allow_commands, channel, raw_rate, raw_encoding),
        }
        over = o.sweep_of(sweep)
        with redirect_stdout(sys.stderr):  # what a user's stage prints must not spoil the JSON
            recipes = api.variants(recipe, over, options)
            if dry:
                outcomes = api.plan_together(recipes, corpus, store, **options)
            else:
                results = api.run_together(recipes, corpus, store, **options)
                outcomes = {label: result.summary for label, result in results.items()}
                summary.show_runs(results.values(), time.monotonic() - began)
        if dry:
            summary.show_plans(outcomes.values(), to_stderr=as_json)
        whole = outcomes.get("") or summary.merged(outcomes)
        if as_json:
            print(json.dumps(whole))
        raise typer.Exit(1 if whole["failed"] and not dry else 0)

    command.__name__ = "plan" if dry else "run"
    return command


run, plan = _command(dry=False), _command(dry=True)
run.__doc__ = "Run a recipe over a corpus, computing only what the store lacks."
plan.__doc__ = "Say what `run` would compute and why, and the bytes that it would add."
