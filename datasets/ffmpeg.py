"""The second decoder: FFmpeg, through PyAV."""

import io
import re
from collections.abc import Iterator

import av
import numpy as np

from cepmill.datasets.decode import BLOCK_FRAMES, Blocks, cut_off
from cepmill.datasets.fetch import Fetched
from cepmill.datasets.formats import check_limits
from cepmill.pipeline.errors import AudioError
from cepmill.pipeline.spec import Array

_SLACK_S = 0.2
"""How far a lossy codec's delay and padding can leave the samples short of the declared length."""
_XING = re.compile(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", re.DOTALL)
_CAF_DATA = re.compile(rb"data\0\0\0(.{5})", re.DOTALL)
_TYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}


class Decoder:
    """Decodes a file's first audio stream. `unsized` says to ignore a WAV header's data size."""

    def __init__(self, fetched: Fetched, unsized: bool):
        self._fetched = fetched
        # A playlist must not make FFmpeg open other files or addresses.
        self._options = {"protocol_whitelist": "none", "ignore_length": str(int(unsized))}
        self.rate_hz = 0
        """Known once a block has been decoded."""

    def blocks(self) -> Blocks:
        """All the samples, in blocks of shape (frames, channels)."""
        data = self._fetched.data
        file = self._fetched.file if data is None else io.BytesIO(data)
        file.seek(0)
        try:
            container = av.open(file, "r", options=self._options)
        except av.FFmpegError:
            raise AudioError(
                "it is not audio in a known format, or its header is damaged"
            ) from None
        with container:
            if not container.streams.audio or container.streams.audio[0].codec_context is None:
                raise AudioError("it holds no audio that can be decoded")
            stream = container.streams.audio[0]
            if container.format.name == "mp3":
                self._check_mp3_size()
            elif container.format.name == "caf":
                self._check_caf_size()
            declared_s = self._declared_s(container.format.name, stream)
            codec = stream.codec_context
            if rate_hz := codec.sample_rate:
                check_limits(rate_hz, codec.layout.nb_channels, int(declared_s * rate_hz))
            if codec.name == "flac":
                codec.options = {"err_detect": "crccheck+explode"}
            elif codec.name == "alac" and container.format.name == "caf":
                # Its last packet has no padding, so FFmpeg's trimming would cut real samples.
                codec.options = {"flags2": "+skip_manual"}
            count = 0
            for batch in self._batches(self._frames(container, stream)):
                block = _samples(batch)
                count += len(block)
                check_limits(self.rate_hz, block.shape[1], count)
                yield block
            if count:
                self._check_matroska_end(container, batch[-1])
        if count and count / self.rate_hz < declared_s - _SLACK_S:
            raise cut_off(count / self.rate_hz / declared_s)

    @staticmethod
    def _declared_s(container: str, stream: av.AudioStream) -> float:
        """The length that the header states, or 0 where FFmpeg guesses it from the bit rate."""
        stated = container in ("nistsphere", "flac", "wv", "ape") or "mp4" in container
        if stated and stream.duration and stream.time_base:
            return float(stream.duration * stream.time_base)
        return 0.0

    def _check_mp3_size(self) -> None:
        """An encoder may put the stream's size in the first frame, which follows any ID3 tag."""
        head, start = self._fetched.piece(0, 10), 0
        if head.startswith(b"ID3"):  # its size takes seven bits of each of four bytes
            start = 10 + sum(byte << 7 * place for place, byte in enumerate(head[:5:-1]))
        if tag := _XING.search(self._fetched.piece(start, 64)):
            declared = int.from_bytes(tag[1])
            if self._fetched.size < 0.98 * declared:  # some encoders count their tags
                raise cut_off(self._fetched.size / declared)

    def _check_caf_size(self) -> None:
        """FFmpeg shortens the data's size to fit the file. A streamed file's size is -1."""
        if chunk := _CAF_DATA.search(self._fetched.piece(0, 8192)):
            declared, held = int.from_bytes(chunk[1]), self._fetched.size - chunk.end()
            if held < declared:
                raise cut_off(held / declared)

    @staticmethod
    def _check_matroska_end(container: av.container.InputContainer, last: av.AudioFrame) -> None:
        """Times are compared, since a call's recording has gaps. The declared length is that of the
        longest stream, and where a stream has a length of its own, FFmpeg has guessed both."""
        first, *others = container.streams
        stated = container.format.name == "matroska,webm" and not (others or first.duration)
        if stated and container.duration and last.time is not None:
            end_s = last.time + last.samples / last.sample_rate
            if end_s < (declared_s := container.duration / av.time_base) - _SLACK_S:
                raise cut_off(end_s / declared_s)

    @staticmethod
    def _frames(
        container: av.container.InputContainer, stream: av.AudioStream
    ) -> Iterator[av.AudioFrame]:
        """In MP3, a packet may fail if it ends the file or is a tag between two joined files."""
        failure, forgiving = None, container.format.name == "mp3"
        try:
            for packet in container.demux(stream):
                try:
                    frames = stream.decode(packet)
                except av.InvalidDataError as error:
                    if not forgiving:
                        raise
                    if not bytes(packet).startswith((b"ID3", b"TAG")):
                        failure = error
                    continue
                if failure and frames and packet.size:
                    raise failure
                yield from frames
        except av.FFmpegError as error:
            if isinstance(error, OSError | MemoryError):
                raise OSError(error.errno, error.strerror) from None
            raise AudioError(f"it is damaged or cut off ({error.strerror})") from None

    def _batches(self, frames: Iterator[av.AudioFrame]) -> Iterator[list[av.AudioFrame]]:
        batch: list[av.AudioFrame] = []
        held, first = 0, None
        for frame in frames:
            shape = frame.sample_rate, frame.layout.nb_channels, frame.format.name
            if shape != (first := first or shape):
                raise AudioError("its sample rate or channels change part of the way through")
            self.rate_hz = shape[0]
            batch.append(frame)
            held += frame.samples
            if held >= BLOCK_FRAMES:
                yield batch
                batch, held = [], 0
        if held:
            yield batch


def _samples(frames: list[av.AudioFrame]) -> Array:
    """The frames joined, as int16 or float32."""
    layout, channels = frames[0].format, frames[0].layout.nb_channels
    dtype = np.dtype(_TYPES[layout.packed.name])
    width = dtype.itemsize * (1 if layout.is_planar else channels)
    pieces = [
        [memoryview(plane)[: frame.samples * width] for plane in frame.planes] for frame in frames
    ]
    planes = [np.frombuffer(b"".join(plane), dtype) for plane in zip(*pieces, strict=True)]
    values = planes[0].reshape(-1, channels) if len(planes) == 1 else np.stack(planes, axis=1)
    if dtype.kind == "u":
        return (values.astype(np.int16) - 128) * 256
    if dtype.kind == "i" and dtype.itemsize > 2:
        return values.astype(np.float32) * np.float32(2.0 ** (1 - 8 * dtype.itemsize))
    return values if dtype.kind == "i" else values.astype(np.float32, copy=False)
