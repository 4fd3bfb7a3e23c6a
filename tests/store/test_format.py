import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr
from stores import EVERYTHING, snapshot

import cepmill
from cepmill import store as stores
from cepmill.pipeline.errors import StoreError
from cepmill.pipeline.store.files import STREAM_BYTES
from cepmill.pipeline.store.records import seal_json, unseal_json

HERE = Path(__file__).parent
VERBS = [
    lambda corpus, store: cepmill.run("fbank", corpus, store),
    lambda corpus, store: cepmill.plan("fbank", corpus, store),
    lambda corpus, store: cepmill.open(store),
    lambda corpus, store: stores.list(store),
    lambda corpus, store: stores.verify(store),
    lambda corpus, store: stores.gc(store, yes=True),
    lambda corpus, store: stores.remove(store, "fbank-corpus"),
]


def test_a_pack_that_streams_to_the_disk_reads_back_whole(store):
    samples = np.random.default_rng(0).uniform(-1, 1, 3 * STREAM_BYTES // 4).astype(np.float32)
    corpus = cepmill.Corpus.from_arrays([samples], 16000)
    np.testing.assert_array_equal(cepmill.run("fbank", corpus, store, to="wave").at(0), samples)


def edit_record(store, change):
    [path] = store.glob("runs/*")
    change(record := unseal_json(path.read_bytes()))
    path.write_bytes(seal_json(record))


def test_a_store_of_format_1_still_opens_verifies_and_compacts(store):
    """format-1 was written by cepmill 0.1.0, from synthetic audio. Never make it again."""
    shutil.copytree(HERE / "format-1", store)
    expected = np.load(HERE / "format-1.npz")
    for _ in range(2):
        result = cepmill.open(store, "sample")
        assert result.ids == ["a", "b", "é/c"]
        assert result.columns["speaker"] == ["x", "x", "y"]
        assert result.frame_shift == 0.01
        for step in ("cmvn", "small"):
            assert np.array_equal(
                np.concatenate(list(result.output(step).values())), expected[step]
            )
        assert result.recipe.models["overall"].about["utterances"] == 3
        assert stores.verify(store)["damaged"] == []
        stores.gc(store, yes=True)


@pytest.mark.parametrize("compact", [False, True])
def test_the_manuals_way_to_read_a_run_without_cepmill(compact, corpus, tmp_path):
    result = cepmill.run("fbank", corpus, tmp_path / "features.zarr", name="train", compact=compact)
    manual = (HERE / "../../docs/store.md").read_text().partition("## Reading without cepmill")[2]
    script = manual.partition("```python")[2].partition("```")[0]
    script += """
import sys
assert "cepmill" not in sys.modules
import numpy
numpy.savez("read.npz", zarr=features, dask=lazy.compute(), xarray=labelled, id=utterance)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    read = np.load(tmp_path / "read.npz")
    for library in ("zarr", "dask", "xarray"):
        assert np.array_equal(read[library], result[str(read["id"])])


def test_zarr_opens_every_array_in_a_store(corpus, store):
    cepmill.run(EVERYTHING, corpus, store)
    nodes = [zarr.open(path.parent, mode="r") for path in store.rglob("zarr.json")]
    arrays = [node for node in nodes if isinstance(node, zarr.Array)]
    assert {"float32", "int16", "uint8"} < {array.dtype.name for array in arrays}
    assert all(array[:].shape == array.shape for array in arrays)


def test_a_newer_format_is_refused_by_every_verb(corpus, store):
    cepmill.run("fbank", corpus, store)
    zarr.open_group(store).attrs["cepmill_format"] = 2
    before = snapshot(store)
    for verb in VERBS:
        with pytest.raises(StoreError, match=r"store format 2.*Upgrade cepmill"):
            verb(corpus, store)
    assert snapshot(store) == before


@pytest.mark.parametrize(
    "content",
    [
        {"thesis.tex": "x"},
        {"zarr.json": json.dumps({"zarr_format": 3, "node_type": "group", "attributes": {}})},
        {"runs/a.json": "{}", f"commits/{'a' * 32}/{'b' * 20}": "x", f"models/{'c' * 32}": "x"},
    ],
)
def test_a_folder_that_is_not_a_store_is_left_alone(content, corpus, store):
    for path, text in content.items():
        (store / path).parent.mkdir(parents=True, exist_ok=True)
        (store / path).write_text(text)
    before, entries = snapshot(store), set(store.rglob("*"))
    for verb in VERBS:
        with pytest.raises(StoreError, match="is not a cepmill store"):
            verb(corpus, store)
    assert (snapshot(store), set(store.rglob("*"))) == (before, entries)


def test_upkeep_makes_no_store_where_there_is_none(corpus, store):
    for verb in VERBS[2:]:
        with pytest.raises(StoreError, match="there is no store"):
            verb(corpus, store)
    assert not store.exists()


def test_opening_a_store_imports_nothing_that_it_names(corpus, store, tmp_path, monkeypatch):
    (tmp_path / "named_in_a_store.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    cepmill.run(EVERYTHING, corpus, store)
    edit_record(store, lambda r: r["recipe"]["steps"]["cmvn"].update(use="named_in_a_store:X"))
    result = cepmill.open(store)
    assert len(dict(result)) == 12
    assert result.recipe.blueprint.steps["cmvn"].use == "named_in_a_store:X"
    for verb in VERBS[3:6]:
        verb(corpus, store)
    assert "named_in_a_store" not in sys.modules


@pytest.mark.parametrize("spelling", ["../outside", "indexes/../../outside", "{outside}"])
def test_a_path_in_a_record_cannot_lead_outside(spelling, corpus, store, tmp_path):
    result = cepmill.run("fbank", corpus, store)
    shutil.copytree(store / result.record["index"]["path"], outside := tmp_path / "outside")
    edit_record(store, lambda r: r["index"].update(path=spelling.format(outside=outside)))
    before = snapshot(outside)
    for verb in (VERBS[2], VERBS[5]):
        with pytest.raises(StoreError):
            verb(corpus, store)
    assert stores.verify(store)["damaged"]
    assert snapshot(outside) == before
