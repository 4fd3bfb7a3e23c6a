import csv
import json

import jiwer
import pytest
from runs import cepmill_command

import cepmill
from cepmill import CepmillError, Recipe


@pytest.fixture
def evaluate(toy, tmp_path):
    def call(recipes="etsi", test=toy / "test.csv", train=toy / "train.csv", **options):
        return cepmill.evaluate(recipes, train, test, tmp_path / "store", jobs=1, **options)

    return call


def work(evaluation, system="etsi"):
    return {step: n["computed"] for step, n in evaluation.steps[system].items() if n["computed"]}


def test_the_rates_are_those_of_the_stored_words(evaluate, toy, tmp_path):
    plain = Recipe.load("etsi").to("deltas")
    found = evaluate({"plain": plain, "cmvn": "etsi"}, noise=toy / "noise", snr_db=[30, -15])
    assert found.row("cmvn", "all", "clean")["wer"] == 0
    assert found.row("plain", "white", -15)["wer"] > 30
    for system in found.systems:
        run = cepmill.open(tmp_path / "store", f"wer-test@{system}")
        assert run.record["evaluation"] == found.document()
        noisy = [row for row, noise in enumerate(run.columns["noise"]) if noise]
        said, heard = [run.columns["text"][i] for i in noisy], [run.at(i) for i in noisy]
        assert found.row(system)["utterances"] == len(noisy) == 24
        assert found.row(system)["wer"] == pytest.approx(100 * jiwer.wer(said, heard), abs=1e-3)
    base, new = found.row("plain"), found.row("cmvn")
    assert new["gain"] == pytest.approx(100 * (1 - new["wer"] / base["wer"]), abs=0.01)


def test_one_more_snr_computes_only_that_snr(evaluate, toy):
    options = {"noise": toy / "noise", "second_pass": True, "train_noise": toy / "noise/blue.wav"}
    before = evaluate(snr_db=[10], **options)
    assert work(before)["recogniser"] == 60
    after = evaluate(snr_db=[0, 10], **options)
    assert set(work(after).values()) == {2 * 6}
    assert {"wave", "first_pass", "adaptation", "second_pass"} <= set(work(after))
    assert after.row("etsi", "all", 10, 2) == before.row("etsi", "all", 10, 2)
    assert work(evaluate(snr_db=[0], **options)) == {}


def test_a_failed_utterance_counts_as_errors(evaluate, toy, tmp_path):
    rows = [{"path": toy / "test0.wav", "text": "X"}, {"path": toy / "gone.wav", "text": "A B C"}]
    found = evaluate(test=cepmill.Corpus.from_rows(rows))
    assert [(each["id"], each["system"]) for each in found.failed] == [("gone", "etsi")]
    row = found.row("etsi")
    assert (row["failed"], row["words"], row["deletions"]) == (1, 4, 3)
    assert evaluate(test=cepmill.Corpus.from_rows(rows[1:])).row("etsi")["wer"] == 100


def test_nothing_is_learned_from_the_test_or_across_its_conditions(evaluate, toy, tmp_path):
    recipe = Recipe.load("etsi").add("stats", "moments", input="deltas")
    recipe = recipe.set({"cmvn.stats": "stats"})
    assert work(evaluate(recipe))["stats"] == 30
    by_session = recipe.set({"stats.by": "session"})
    evaluate(by_session, noise=toy / "noise/white.wav", snr_db=5)
    assert work(evaluate(by_session, noise=toy / "noise/white.wav", snr_db=[5, 0]))["stats"] == 6


def test_changes_and_sweeps_reach_the_recipes_that_have_their_steps(evaluate, tmp_path):
    over = {"cepstra.count": [10, 13], "first_pass.word_penalty": [50, 1000]}
    changes = {"recogniser.gaussians": 1, "logmel.bands": 20, "adaptation.prior_frames": 500}
    found = evaluate(["fbank", "mfcc"], over=over, set=changes, second_pass=True, name="swept")
    assert len(found.systems) == 6
    assert found.systems[0] == "fbank,first_pass.word_penalty=50"
    run = cepmill.open(tmp_path / "store", "swept@mfcc,cepstra.count=10,first_pass.word_penalty=50")
    steps = run.record["recipe"]["steps"]
    assert run.record["steps"]["asr_deltas"]["spec"]["width"] == 30
    assert (steps["second_pass"]["word_penalty"], steps["recogniser"]["gaussians"]) == (50, 1)
    assert steps["adaptation"]["prior_frames"] == 500


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"set": {"recognizer.gaussians": 2}}, "Did you mean 'recogniser'"),
        ({"snr_db": 5}, "needs 'noise'"),
        ({"recipes": []}, "at least one recipe"),
        ({"recipes": Recipe.load("etsi").to("wave")}, "gives waveform"),
        ({"dictionary": "absent.dic"}, "cannot read .*absent.dic"),
        ({"test": cepmill.Corpus.from_arrays([[0.0]], 8000)}, "no transcripts"),
        ({"test": cepmill.Corpus.from_arrays([[0.0]] * 2, 8000, text=["A", ""])}, "for '1'"),
    ],
)
def test_a_wrong_call_is_refused_before_the_store_is_made(evaluate, tmp_path, options, message):
    with pytest.raises(CepmillError, match=message):
        evaluate(**options)
    assert not (tmp_path / "store").exists()


def test_what_a_stage_prints_stays_out_of_the_json(toy, tmp_path):
    stage = "class Talk(cepmill.Stage):\n def apply(self, x): print('said'); return x"
    (tmp_path / "talker.py").write_text(f"import cepmill\n{stage}")
    corpora = ["--train", toy / "train.csv", "--test", toy / "test.csv"]
    options = ["--set", "cmvn.use=talker:Talk", "--jobs", "1", "--json"]
    done = cepmill_command("evaluate", "etsi", *corpora, *options, cwd=tmp_path)
    assert done.json["rows"]
    assert "said" in done.stderr


def test_the_command_prints_and_writes_the_table_that_one_process_gives(toy, tmp_path):
    corpora = ["--train", toy / "train.csv", "--test", toy / "test.csv", "--noise", toy / "noise"]
    options = ["--snr", "20, -5 dB", "--tables", "out", "--name", "../a", "--jobs", "2", "--json"]
    done = cepmill_command("evaluate", "etsi", *corpora, *options, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "20 dB  -5 dB" in done.stderr
    assert json.loads((tmp_path / "out/..%2Fa.wer.json").read_text()) == done.json
    with (tmp_path / "out/..%2Fa.wer.csv").open() as file:
        rates = [float(row["wer"]) for row in csv.DictReader(file)]
    assert rates == [row["wer"] for row in done.json["rows"]]
    here = cepmill.evaluate(
        "etsi", *corpora[1:4:2], tmp_path / "serial", noise=toy / "noise", snr_db=[20, -5], jobs=1
    )
    assert here.rows == done.json["rows"]
