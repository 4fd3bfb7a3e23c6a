"""Getting features out again: random reads, and exports."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np

import cepmill
from timing.common import Table, best_seconds, write_corpus

READS = 2000


def reads(scratch: Path, scale: float) -> Table:
    """Random reads a second from a warm page cache. cepmill checks a checksum; Lhotse has none."""
    import lhotse

    from cepmill.datasets.torch import FeatureDataset

    for seconds in (3, 15):
        corpus = write_corpus(scratch / f"corpus{seconds}", round(7200 * scale / seconds), seconds)
        cepmill.run("fbank", corpus, scratch / f"store{seconds}", jobs=1)
        result = cepmill.open(scratch / f"store{seconds}")
        dataset = FeatureDataset(result)
        cuts = lhotse.CutSet.from_manifests(lhotse.RecordingSet.from_dir(corpus, "*.wav"))
        cuts = list(
            cuts.compute_and_store_features(
                lhotse.Fbank(),
                scratch / f"lhotse{seconds}",
                storage_type=lhotse.NumpyFilesWriter,
                progress_bar=False,
            )
        )
        readers = {
            "Lhotse": lambda row, cuts=cuts: cuts[row].load_features(),
            "`result[id]`": lambda row, result=result: result[result.ids[row]],
            "`FeatureDataset`": dataset.__getitem__,
        }
        rows = np.random.default_rng(0).integers(len(result), size=READS).tolist()
        spent = best_seconds(
            {k: lambda f=f, rows=rows: [f(r) is None for r in rows] for k, f in readers.items()}
        )
        yield {"Utterances": f"{seconds} s"} | {
            name: f"{READS / s:,.0f}" + (f", **{spent['Lhotse'] / s:.1f}x**" * (name != "Lhotse"))
            for name, s in spent.items()
        }


def exports(scratch: Path, scale: float) -> Table:
    """Two hours of log-Mel, from the store to each format. The peers' writers are fed the same."""
    import kaldiio
    import lhotse

    out = scratch / "out"

    def with_kaldiio(result: cepmill.Result) -> None:
        out.mkdir()
        with kaldiio.WriteHelper(f"ark,scp:{out}/feats.ark,{out}/feats.scp") as write:
            for utterance in result:
                write(utterance, result[utterance])

    def with_lhotse(result: cepmill.Result) -> None:
        with lhotse.NumpyFilesWriter(out) as writer:
            for utterance in result:
                writer.write(utterance.replace("/", "-"), result[utterance])

    for seconds in (3, 15):
        corpus = write_corpus(scratch / f"corpus{seconds}", round(7200 * scale / seconds), seconds)
        result = cepmill.run("fbank-lhotse", corpus, scratch / f"store{seconds}", jobs=1)
        writers = {"kaldiio": partial(with_kaldiio, result), "Lhotse": partial(with_lhotse, result)}
        peers = {"kaldi": "kaldiio", "lhotse": "Lhotse", "npy": "Lhotse"}
        writers |= {form: partial(cepmill.export, result, out, form) for form in peers}
        spent = dict.fromkeys(writers, float("inf"))
        for name in [*writers] * 5:
            spent[name] = min(spent[name], best_seconds({name: writers[name]}, 1)[name])
            shutil.rmtree(out)
        yield {"Utterances": f"{seconds} s"} | {
            f"`{form}` ({peer})": f"{spent[form]:.2f} s, **{spent[peer] / spent[form]:.2f}x**"
            for form, peer in peers.items()
        }
