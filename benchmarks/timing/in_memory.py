"""`Recipe.apply` against the peers' calls, on samples in memory."""

import tracemalloc
from collections.abc import Callable
from pathlib import Path

import numpy as np

import cepmill
from timing.common import Table, best_seconds, clips

Extractor = Callable[[np.ndarray], object]


def _peers() -> dict[str, Extractor]:
    import lhotse
    from audioflux import MelSpectrogram
    from noisereduce import reduce_noise

    wide, narrow = (
        MelSpectrogram(num=bands, samplate=16000, radix2_exp=9, slide_length=160)
        for bands in (80, 23)
    )
    fbank = lhotse.Fbank()

    def denoiser(rate: int) -> Extractor:
        settings = {"stationary": True, "n_fft": rate * 32 // 1000, "padding": rate // 4}
        return lambda x: reduce_noise(x, rate, **settings)

    return {
        "audioflux log-Mel": lambda x: np.log(wide.spectrogram(x) + 1e-10).T,
        "audioflux MFCC": lambda x: narrow.mfcc(narrow.spectrogram(x), 13).T,
        "Lhotse log-Mel": lambda x: fbank.extract(x, 16000),
        "noisereduce, 16 kHz": denoiser(16000),
        "noisereduce, 8 kHz": denoiser(8000),
    }


CONTESTS = [
    ("fbank", 16000, "audioflux log-Mel"),
    ("fbank", 16000, "Lhotse log-Mel"),
    ("mfcc", 16000, "audioflux MFCC"),
    ("mvdr", 16000, "Lhotse log-Mel"),
    *((name, 16000, "noisereduce, 16 kHz") for name in ("pf", "pf-paper", "robust")),
    *((name, 8000, "noisereduce, 8 kHz") for name in ("cckf", "cckf-paper")),
    *((name, 16000, "noisereduce, 16 kHz") for name in ("cckf", "cckf-paper")),
]


def apply(scratch: Path, scale: float) -> Table:
    """Each cell: the ratio to the peer's speed, and cepmill's in multiples of real time.

    The peak is of what cepmill allocates for the hour, beside the samples that it is given.
    """
    peers = _peers()
    for name, rate_hz, peer in CONTESTS:
        recipe = cepmill.Recipe.load(name).set({"wave.rate_hz": rate_hz})
        row: dict[str, object] = {"Recipe": f"`{name}`", "Against": peer}
        for label, seconds, count in (("3 s", 3, 40), ("15 s", 15, 8), ("1 h", 3600 * scale, 1)):
            audio = [np.array(clip) for clip in clips(count, seconds, rate_hz)]
            calls = {"ours": lambda x, r=recipe, hz=rate_hz: r.apply(x, hz), "peer": peers[peer]}
            for call in calls.values():
                call(audio[0][: 3 * rate_hz])
            jobs = {k: lambda f=f, xs=audio: [f(x) is None for x in xs] for k, f in calls.items()}
            slow = count == 1 and peer.startswith("noisereduce")
            spent = best_seconds(jobs, 1 if slow else 3 if count == 1 else 5)
            speed = count * seconds / spent["ours"]
            row[label] = f"**{spent['peer'] / spent['ours']:.2f}x** ({speed:,.0f})"
        tracemalloc.start()
        jobs["ours"]()
        yield row | {"Peak": f"{tracemalloc.get_traced_memory()[1] >> 20} MB"}
        tracemalloc.stop()
