import os
import pty
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest
from runs import cepmill_command, cepmill_here, computed, same_bits

import cepmill
from cepmill import builtin, reference
from cepmill.stages import CATALOGUE


def test_run_prints_json_alone_on_standard_output(corpus, capsys):
    done = cepmill_here(capsys, "run", "fbank", corpus, "--set", "logmel.bands=40", "--json")
    assert done.returncode == 0
    assert done.json["utterances"] == 5
    assert done.json["audio_seconds"] == pytest.approx(2.5)
    assert done.json["steps"]["logmel"] == {"computed": 5, "reused": 0}
    assert "5 utterances, 2.5 s of audio" in done.stderr
    assert cepmill.open("features.zarr", "fbank-corpus")["u000"].shape == (28, 40)
    assert cepmill_here(capsys, "run", "fbank", corpus).stdout == ""


def test_failures_exit_with_1_and_cannot_steer_the_terminal(corpus, capsys):
    (corpus / "bad\x1b[31m.wav").write_text("not audio")
    done = cepmill_here(capsys, "run", "fbank", corpus, "--json")
    assert (done.returncode, done.json["utterances"]) == (1, 5)
    assert done.json["failed"][0]["id"] == "bad\x1b[31m"
    assert r"bad\x1b[31m at audio" in done.stderr
    assert "\x1b" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run fbank nowhere", "no file or folder"),
        ("run fbank corpus --set logmel.bands", "has no '='"),
        ("run fbank corpus --set logmel.bands=eighty", "step 'logmel'"),
        ("run fbank corpus --to mel", "no step 'mel'"),
        ("run pf corpus --to speech", "is a model"),
        ("run fbank corpus --jobs 0", "--jobs"),
        ("run fbank corpus --jobs 2 --scheduler tcp://127.0.0.1:1", "not both"),
        ("run fbank corpus -o corpus", "not a cepmill store"),
        ("run fbank corpus --name " + "x" * 300, "name"),
        ("export nowhere out --format npy", "no store"),
        ("report nowhere", "no store"),
        ("stages logmell", "Did you mean 'logmel'"),
        ("recipes fbnk", "Did you mean 'fbank'"),
    ],
)
def test_a_wrong_call_exits_with_2_and_says_why(arguments, message, corpus, capsys):
    done = cepmill_here(capsys, *arguments.split())
    assert done.returncode == 2
    assert message in done.stderr
    assert len(list(corpus.iterdir())) == 5


def test_any_name_stays_inside_the_store(corpus, capsys):
    for name in ("../../out", "a/b", "ünï code", ".."):
        assert cepmill_here(capsys, "run", "fbank", corpus, "--name", name).returncode == 0
        assert cepmill.open("features.zarr", name).name == name
    assert sorted(path.name for path in Path().iterdir()) == ["corpus", "features.zarr"]
    with pytest.raises(cepmill.CepmillError, match="4 runs; name one of"):
        cepmill.open("features.zarr")


def test_plan_and_sweep(corpus, capsys):
    cepmill_here(capsys, "run", "mvdr", corpus)
    plan = cepmill_here(capsys, "plan", "mvdr", corpus, "--set", "cepstra.count=13")
    assert "count: 20 -> 13" in plan.stdout
    swept = cepmill_here(capsys, "run", "mvdr", corpus, "--sweep", "cepstra.count=13,20", "--json")
    assert {label: computed(v) for label, v in swept.json["variants"].items()} == {
        "cepstra.count=13": {"cepstra": 5, "cmvn": 5},
        "cepstra.count=20": {},
    }


def test_export_writes_the_named_run(corpus, capsys):
    cepmill_here(capsys, "run", "fbank", corpus)
    assert (
        cepmill_here(capsys, "export", "features.zarr", "out", "--format", "kaldi").returncode == 0
    )
    assert Path("out/feats.scp").read_text().count("\n") == 5
    assert cepmill_here(capsys, "export", "features.zarr", "out", "--format", "npy").returncode == 2


def test_a_printed_recipe_is_the_recipe(corpus, capsys):
    listed = cepmill_here(capsys, "recipes").stdout
    assert all(name in listed for name in builtin.recipe_files())
    Path("mine.toml").write_text(cepmill_here(capsys, "recipes", "pf").stdout)
    assert tomllib.loads(Path("mine.toml").read_text())["outputs"] == ["cmvn"]
    assert same_bits(
        cepmill.run("mine.toml", corpus, "a.zarr"), cepmill.run("pf", corpus, "b.zarr")
    )


def test_the_stage_reference_follows_the_code(capsys):
    page = Path(__file__).parents[2] / "docs/stages.md"
    assert page.read_text() == reference.page() + "\n", "run `make reference`"
    assert cepmill_here(capsys, "stages", "logmel").stdout in page.read_text()
    listed = cepmill_here(capsys, "stages").stdout
    assert all(f"  {name} " in listed for name in CATALOGUE)


@pytest.mark.parametrize(
    ("words", "offered"), [("cepmill pl", ["plan"]), ("cepmill run cc", ["cckf", "cckf-paper"])]
)
def test_the_shell_completes(words, offered):
    position = str(len(words.split()) - 1)
    done = cepmill_command(_CEPMILL_COMPLETE="complete_bash", COMP_WORDS=words, COMP_CWORD=position)
    assert done.stdout.split() == offered


def test_help_imports_nothing_heavy():
    code = "import sys, cepmill.cli; print({'numpy', 'pydantic', 'numba', 'dask'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_terminal_gets_a_progress_bar(corpus):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "cepmill", "run", "fbank", corpus]
    with subprocess.Popen(command, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # which is how a terminal says that its program has ended
            while piece := os.read(ours, 4096):
                shown += piece
        os.close(ours)
    assert process.returncode == 0
    assert b"computing" in shown
    assert b"5 utterances" in shown


def test_a_file_that_a_stage_leaves_open_is_flushed_at_exit(corpus):
    stage = "class Log(cepmill.Stage):\n def apply(self, x): print('seen', file=LOG); return x"
    Path("noting.py").write_text(f"import cepmill\nLOG = open('log.txt', 'w')\n{stage}")
    cepmill_command("run", "mvdr", corpus, "--set", "cmvn.use=noting:Log", "--jobs", 1)
    assert Path("log.txt").read_text().split() == ["seen"] * 5


@pytest.mark.parametrize("jobs", [1, 2])
def test_what_a_stage_prints_stays_out_of_the_json(jobs, corpus):
    stage = "class Talk(cepmill.Stage):\n def apply(self, x): print('said', flush=True); return x"
    Path("talker.py").write_text(f"import cepmill\nprint('imported')\n{stage}")
    arguments = ["run", "mvdr", corpus, "--set", "cmvn.use=talker:Talk", "--jobs", jobs, "--json"]
    done = cepmill_command(*arguments)
    assert done.json["utterances"] == done.stderr.count("said") == 5
