import csv
import struct
import tracemalloc

import av
import numpy as np
import psutil
import pytest
import soundfile
import xxhash
from recordings import noise, read_all, read_one, write

from cepmill.datasets import decode, fetch
from cepmill.datasets.corpus import Corpus
from cepmill.datasets.load import load_corpus
from cepmill.pipeline.errors import AudioError, CorpusError, UnreachableError

RAW = {".raw": "s16le", ".08": "s16be"}
LOSSLESS = [
    *("pcm16.wav", "pcm24_extensible.wav", "float32.wav", "rf64.wav", "rifx.wav", "pcm16.aiff"),
    *("streamed_ffmpeg.wav", "streamed_sox.wav", "data_size_zero.wav", "eight_channels.wav"),
    *("pcm_le.sph", "pcm_be.sph", "shorten.sph", "sphere_named_as.WAV", "s16le.raw", "s16be.08"),
    *("streamed.flac", "id3.flac"),
]
SIZED = [
    *("pcm16.wav", "pcm24_extensible.wav", "float32.wav", "rf64.wav", "rifx.wav", "ulaw.wav"),
    *("pcm16.aiff", "pcm_le.sph", "ulaw.sph", "shorten.sph", "id3.flac", "streamed.flac"),
    *("lossy.mp3", "lossy.m4a", "lossy.ogg", "lossy.opus"),
]


def stated(path):
    return {"raw_rate_hz": 16000, "raw_encoding": RAW[path.suffix]} if path.suffix in RAW else {}


@pytest.fixture
def all_long(monkeypatch):
    """Treat any recording as one too long to hold."""

    def lower():
        monkeypatch.setattr(fetch, "HELD_BYTES", 100)
        monkeypatch.setattr(decode, "HELD_VALUES", 100)
        for module in ("decode", "reading", "ffmpeg"):
            monkeypatch.setattr(f"cepmill.datasets.{module}.BLOCK_FRAMES", 3001)

    return lower


def encode_mp3(path, samples, **options):
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream("mp3", 16000, layout="mono", options={"abr": "1"})
        stream.codec_context.bit_rate = 48_000
        frame = av.AudioFrame.from_ndarray(samples.T.copy(), "s16", "mono")
        frame.sample_rate = 16000
        container.mux(stream.encode(frame) + stream.encode(None))


def test_every_format_reads_at_its_length(data):
    with (data / "formats/expected.tsv").open() as file:
        expected = list(csv.DictReader(file, delimiter="\t"))
    assert len(expected) > 50
    for row in expected:
        path = data / "formats" / row["file"]
        [reading] = load_corpus(path, **stated(path)).read()
        assert not isinstance(reading, Exception), reading
        [block] = reading.audio.blocks
        assert block.dtype == np.float32
        assert block.flags.c_contiguous
        assert block.flags.writeable
        assert reading.content == xxhash.xxh3_128_digest(path.read_bytes())
        assert reading.averaged == (row["channels"] != "1")
        rate, frames = int(row["sample_rate"]), int(row["frames"])
        if path.suffix == ".opus":  # listed at 48 kHz, and read at the rate that the encoder had
            rate, frames = reading.audio.rate_hz, frames * reading.audio.rate_hz // rate
        padding = 1024 if path.suffix == ".m4a" else 0  # listed with AAC's last frame untrimmed
        assert reading.audio.rate_hz == rate, path
        assert 0 <= frames - len(block) <= padding, path


@pytest.mark.parametrize("name", LOSSLESS)
def test_lossless_formats_give_the_source_samples(data, name):
    source, _ = soundfile.read(data / "an4/test/audio/fcaw-an406.flac", dtype="float32")
    path = data / "formats/written" / name
    np.testing.assert_array_equal(read_one(path, **stated(path)), source)


def test_long_files_and_their_segments_equal_a_full_decode(data, all_long):
    paths = sorted((data / "formats/written").iterdir())
    wholes = [read_one(path, **stated(path)) for path in paths]
    all_long()
    for path, whole in zip(paths, wholes, strict=True):
        [reading] = load_corpus(path, **stated(path)).read()
        assert not isinstance(reading.audio.blocks, tuple)
        assert reading.content == xxhash.xxh3_128_digest(path.read_bytes())
        pairs = list(zip(reading.audio.blocks, reading.audio.blocks, strict=True))  # taking turns
        for blocks in zip(*pairs, strict=True):
            np.testing.assert_array_equal(np.concatenate(blocks), whole, str(path))

        spans, rate = [(2.5, 2.75), (0.5, 3.5), (0, 0.125), (3, None)], reading.audio.rate_hz
        rows = [{"path": path, "start": start, "end": end} for start, end in spans]
        parts = read_all(Corpus.from_rows(rows, **stated(path))).values()
        for (start, end), part in zip(spans, parts, strict=True):
            sliced = whole[int(start * rate + 0.5) : end and int(end * rate + 0.5)]
            np.testing.assert_array_equal(part, sliced, str(path))


@pytest.mark.parametrize("long", [False, True])
@pytest.mark.parametrize("name", SIZED)
def test_a_file_cut_in_half_fails(data, tmp_path, all_long, name, long):
    whole = (data / "formats/written" / name).read_bytes()
    (tmp_path / name).write_bytes(whole[: len(whole) // 2])
    if long:
        all_long()
    try:
        error = read_one(tmp_path / name)
    except AudioError as raised:
        error = raised
    assert type(error) is AudioError
    assert name in str(error)


def test_an_m4a_is_as_long_as_the_audio_that_was_encoded(data):
    source = soundfile.info(data / "an4/test/audio/fcaw-an406.flac")
    assert len(read_one(data / "formats/written/lossy.m4a")) == source.frames


def encode(path, codec, seconds, **options):
    """A second of noise at each of these times."""
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, 16000, layout="mono")
        for second in seconds:
            frame = av.AudioFrame.from_ndarray(noise(16000).T.copy(), "s16", "mono")
            frame.sample_rate, frame.pts = 16000, 16000 * second
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


@pytest.mark.parametrize(
    ("name", "codec"), [("a.webm", "libopus"), ("a.mka", "flac"), ("a.caf", "pcm_s16le")]
)
def test_a_matroska_or_caf_file_cut_in_half_fails(tmp_path, name, codec):
    encode(path := tmp_path / name, codec, range(3))
    assert len(read_one(path)) in (48_000, 144_000)  # Opus decodes at 48 kHz
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert "cut off" in str(read_one(path))


@pytest.mark.parametrize("length", [4000, 50_304, 64_000])
@pytest.mark.parametrize("name", ["alac.caf", "alac.m4a", "alac.mka", "flac.mka", "wavpack.wv"])
def test_a_lossless_codec_keeps_its_last_partial_packet(tmp_path, name, length):
    samples = np.random.default_rng(0).integers(-9999, 9999, (1, length), np.int16)
    frame = av.AudioFrame.from_ndarray(samples, format="s16", layout="mono")
    frame.sample_rate, frame.pts, form = 16000, 0, "s16" if "flac" in name else "s16p"
    with av.open(path := tmp_path / name, "w") as container:
        stream = container.add_stream(path.stem, 16000, layout="mono", format=form)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    np.testing.assert_array_equal(read_one(path), samples[0] / 32768)


@pytest.mark.parametrize("options", [{}, {"live": "1"}])
def test_a_matroska_file_with_gaps_or_no_length_is_whole(tmp_path, options):
    encode(path := tmp_path / "a.mka", "pcm_s16le", [0, 5, 9], **options)
    assert len(read_one(path)) == 48_000


@pytest.mark.parametrize("size", [0, 0xFFFFFFFF])
def test_a_wav_header_without_a_size_is_not_trusted(tmp_path, size):
    path = tmp_path / "a.wav"
    samples = write(path, noise(32000))
    path.write_bytes(path.read_bytes()[:40] + struct.pack("<I", size) + path.read_bytes()[44:])
    np.testing.assert_array_equal(read_one(path), samples)


def test_an_mp3_without_a_length_tag_is_read_to_its_end(tmp_path):
    samples = np.concatenate([noise(8000), np.zeros((72000, 1), np.int16)])  # a falling bit rate
    encode_mp3(tmp_path / "a.mp3", samples, write_xing="0")
    assert 80000 <= len(read_one(tmp_path / "a.mp3")) < 82000


def test_tags_after_an_mp3_do_no_harm(tmp_path):
    path = tmp_path / "a.mp3"
    encode_mp3(path, noise(16000))
    samples = read_one(path)
    whole = path.read_bytes()
    path.write_bytes(whole + b"LYRICSBEGIN" + b"la " * 300 + b"TAG" + bytes(125))
    np.testing.assert_array_equal(read_one(path)[:15000], samples[:15000])
    path.write_bytes(whole * 2)
    assert len(read_one(path)) >= 32000


def test_every_sample_type_has_one_scale(tmp_path):
    samples = noise(1000)
    for name, subtype in [("a.wav", "PCM_16"), ("b.wav", "PCM_24"), ("c.wav", "FLOAT")]:
        write(tmp_path / name, samples, subtype=subtype)
    write(tmp_path / "d.flac", samples, subtype="PCM_24")
    for values in read_all(load_corpus(tmp_path)).values():
        np.testing.assert_array_equal(values, samples[:, 0] / 32768)


def test_channels_are_chosen_or_averaged(tmp_path):
    path = tmp_path / "a.wav"
    left, right = write(path, noise(1000, 2)).T
    np.testing.assert_array_equal(read_one(path, channel=0), left)
    np.testing.assert_array_equal(read_one(path, channel=1), right)
    np.testing.assert_array_equal(read_one(path), (left + right) / 2)
    assert [next(load_corpus(path, channel=c).read()).averaged for c in (None, 1)] == [True, False]
    assert "has no channel 2: it has 2" in str(read_one(path, channel=2))


def test_bad_files_fail_alone_and_leave_nothing_open(tmp_path):
    good = write(tmp_path / "good.flac")
    write(tmp_path / "nan.wav", np.array([0, np.nan, 0.5]), subtype="FLOAT")
    write(tmp_path / "inf.wav", np.array([[np.inf, -np.inf]]), subtype="FLOAT")
    write(tmp_path / "header.wav", noise(0))
    (tmp_path / "empty.wav").touch()
    (tmp_path / "text.wav").write_text("This is not audio.\n" * 50)
    (tmp_path / "playlist.mp3").write_text("ffconcat version 1.0\nfile good.flac\n")
    (tmp_path / "missing.wav").symlink_to("nowhere")
    before = psutil.Process().num_fds()
    rows = read_all(load_corpus(tmp_path))
    assert psutil.Process().num_fds() <= before
    np.testing.assert_array_equal(rows.pop("good"), good)
    assert type(rows.pop("missing")) is UnreachableError
    assert len(rows) == 6
    for name, error in rows.items():
        assert type(error) is AudioError
        assert str(tmp_path / name) in str(error)


def test_damaged_bytes_give_samples_or_a_failure(data, tmp_path):
    rng = np.random.default_rng(0)
    for name in SIZED:
        whole = np.fromfile(data / "formats/written" / name, np.uint8)[:20000]
        for trial in range(8):
            damaged = whole[: rng.choice([rng.integers(1, 100), len(whole)])].copy()
            damaged[rng.integers(0, min(64, len(damaged)), 3)] = rng.integers(0, 256, 3)
            damaged.tofile(tmp_path / f"{trial}{name.replace('.', '_')}.wav")
    for row in read_all(load_corpus(tmp_path)).values():
        assert type(row) is AudioError or np.isfinite(row).all()


def test_headerless_audio_needs_its_format(tmp_path):
    samples = noise(800)
    samples[0] = -5  # which is how an MP3 file begins
    samples.astype(">i2").tofile(tmp_path / "a.08")
    wav = write(tmp_path / "b.wav")
    assert "--raw-rate" in str(read_all(load_corpus(tmp_path))["a"])
    rows = read_all(load_corpus(tmp_path, raw_rate_hz=8000, raw_encoding="s16be"))
    np.testing.assert_array_equal(rows["a"], samples[:, 0] / 32768)
    np.testing.assert_array_equal(rows["b"], wav)
    with pytest.raises(CorpusError, match="both"):
        load_corpus(tmp_path, raw_rate_hz=8000)
    with pytest.raises(CorpusError, match="Did you mean 's16"):
        load_corpus(tmp_path, raw_rate_hz=8000, raw_encoding="s16")


def test_audio_past_the_limits_is_refused(tmp_path):
    write(tmp_path / "slow.wav", noise(10), rate=10)
    write(tmp_path / "wide.wav", noise(10, 300))
    with (tmp_path / "long.raw").open("wb") as file:
        file.truncate(49 * 3600 * 8000)  # sparse
    rows = read_all(load_corpus(tmp_path, raw_rate_hz=8000, raw_encoding="ulaw"))
    assert "1,000 to 768,000 Hz" in str(rows["slow"])
    assert "the limit is 256" in str(rows["wide"])
    assert "48 hours" in str(rows["long"])


def test_a_long_file_is_never_held(tmp_path):
    path, minute = tmp_path / "long.wav", noise(48000 * 60, 2)
    with soundfile.SoundFile(path, "w", 48000, 2) as file:
        for _ in range(5):
            file.write(minute)
    tracemalloc.start()
    [reading] = load_corpus(path).read()
    frames = sum(map(len, reading.audio.blocks))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert frames == 5 * len(minute)
    assert peak < path.stat().st_size / 8

    with path.open("ab") as file:
        file.write(b"more")
    with pytest.raises(UnreachableError, match="changed"):
        list(reading.audio.blocks)


def test_segments_of_lossy_audio_decode_it_once(tmp_path, all_long, monkeypatch):
    path = tmp_path / "a.ogg"
    write(path, noise(16000 * 20))
    all_long()
    decoded, read = [], decode._read
    monkeypatch.setattr(decode, "_read", lambda s, n: decoded.append((s.format, n)) or read(s, n))
    rows = [{"path": path, "start": at / 10, "end": at / 10 + 0.1} for at in range(199, -1, -1)]
    assert {len(part) for part in read_all(Corpus.from_rows(rows)).values()} == {1600}
    assert sum(frames for container, frames in decoded if container == "OGG") == 16000 * 20
