"""Demuxes and decodes a video container with FFmpeg, which may read nothing but the given file."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import IO, cast

import av
import av.logging
from av.container import InputContainer
from av.stream import Disposition

from figleaf.core.errors import ModerationError
from figleaf.core.findings import Reason
from figleaf.core.limits import MAX_VIDEO_FRAME_PIXELS, Limits
from figleaf.media import containers
from figleaf.media.formats import build_unsupported_error, can_contain_image

MAX_TRACKS = 16  # video tracks and cover images; each track needs a pass over the file
DECODERS = (
    *("h264", "hevc", "vp8", "vp9", "libvpx", "libvpx-vp9", "libdav1d"),
    *("h263", "mpeg4", "msmpeg4v2", "msmpeg4", "mpeg2video", "mjpeg", "prores"),
)
# WebM stores alpha beside each packet, which only these decoders read.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
_DECODER_OPTIONS = {"max_pixels": str(MAX_VIDEO_FRAME_PIXELS), "threads": "1"}
_OPEN_OPTIONS = {
    "format_whitelist": "mov,matroska,avi",  # none of which is a playlist
    "protocol_whitelist": "none",
    "codec_whitelist": ",".join(DECODERS),
    "ignore_editlist": "1",  # some players show the frames that an edit list hides
    **_DECODER_OPTIONS,
}
# Errors that FFmpeg also logs for complete files. `containers.is_truncated` covers the last one.
_HARMLESS_ERRORS = re.compile(
    "SEI|mmco|co located POCs|number of reference frames|APP fields|File ended prematurely"
)

TRUNCATED = Reason("truncated", "The video is truncated or corrupt, so it was analyzed in part.")
UNREAD_TRACK = Reason("unread_frames", "A video track or a cover image could not be decoded.")


@dataclass(frozen=True)
class Track:
    stream_index: int
    pixel_count: int  # of one frame
    pixel_aspect: float


class VideoFile:
    """The tracks and the cover images of `file`, checked against `limits` before decoding.

    Raises `ModerationError`, or FFmpeg's own error. Damage that leaves frames is added to `gaps`.
    """

    def __init__(self, file: IO[bytes], limits: Limits, gaps: list[Reason]) -> None:
        self._file, self._limits, self._gaps = file, limits, gaps
        self._frame_count = self._pixel_count = 0
        self.duration_seconds = 0.0  # of the frames decoded so far
        self.tracks: list[Track] = []
        self.covers: list[bytes] = []
        av.logging.set_level(av.logging.ERROR)
        av.logging.set_skip_repeated(False)  # or a second file with the same damage logs nothing
        if containers.is_truncated(file):
            gaps.append(TRUNCATED)
        with self._open_container() as container:
            self.has_sound = bool(container.streams.audio)
            self._read_streams(container)
            self._check_declared_work(container)

    def iter_frames(self, track: Track) -> Iterator[tuple[av.VideoFrame, float]]:
        """Yield each frame of `track` that can be decoded, with its timestamp in seconds."""
        with self._open_container() as container:
            stream = container.streams[track.stream_index]
            assert isinstance(stream, av.VideoStream)
            decoder = _create_decoder(stream)
            time_base, start, timestamp = float(stream.time_base), None, None
            interval = 1 / float(stream.guessed_rate or 25)
            packet_count, previous_count = 0, self._frame_count
            for packet in self._iter_packets(container, stream):
                packet_count += packet is not None
                frames = []
                with self._record_damage():
                    frames = decoder.decode(packet)
                for frame in frames:
                    if frame.pts is not None:
                        start = frame.pts if start is None else start
                        timestamp = max((frame.pts - start) * time_base, timestamp or 0)
                    else:
                        timestamp = 0 if timestamp is None else timestamp + interval
                    self._count_frame(frame, timestamp)
                    index = self._frame_count - previous_count - 1
                    mean_interval = timestamp / index if index else interval
                    end = timestamp + (
                        frame.duration * time_base if frame.duration > 1 else mean_interval
                    )
                    self.duration_seconds = max(self.duration_seconds, end)
                    yield frame, timestamp
            if self._frame_count == previous_count:
                self._gaps.append(UNREAD_TRACK)
            # AVI's frame count includes the empty chunks of dropped frames.
            elif packet_count < stream.frames and container.format.name != "avi":
                self._gaps.append(TRUNCATED)

    def require_tracks(self) -> None:
        """Raise `ModerationError` if the file has no video track that can be decoded."""
        if self.tracks:
            return
        if UNREAD_TRACK in self._gaps:
            raise build_unsupported_error("a video with an unsupported codec")
        if self.has_sound:
            raise build_unsupported_error("a sound file")
        raise ValueError("it has no video track")

    @contextmanager
    def _open_container(self) -> Iterator[InputContainer]:
        self._file.seek(0)
        with av.logging.Capture() as messages:
            container = av.open(self._file, "r", options=_OPEN_OPTIONS, io_open=_reject_reference)
        with container:
            # Opening reads the first packets, and Matroska reports damage in them only by logging.
            self._check_messages(text for _, name, text in messages if "matroska" in name)
            yield container

    def _read_streams(self, container: InputContainer) -> None:
        is_heif = not containers.is_video_file(self._file)
        # A player starts with the default track.
        streams = sorted(
            container.streams.video, key=lambda x: ~x.disposition & Disposition.default
        )
        for stream in streams:
            if is_heif and stream.duration is None:
                continue  # an image item, which the still image decoder reads
            if len(self.tracks) + len(self.covers) == MAX_TRACKS:
                self._gaps.append(UNREAD_TRACK)
            elif _is_cover(stream):
                self._read_cover(stream)
            elif stream.cctx is None or stream.cctx.name not in DECODERS:
                self._gaps.append(UNREAD_TRACK)
            else:
                pixel_count = stream.cctx.width * stream.cctx.height
                self._limits.check_video_frame(pixel_count)
                aspect = float(stream.sample_aspect_ratio or stream.cctx.sample_aspect_ratio or 1)
                self.tracks.append(Track(stream.index, pixel_count, aspect))
        for attachment in container.streams.attachments:
            if can_contain_image(data := attachment.data):
                self.covers.append(data)
        if len(self.covers) > MAX_TRACKS:
            del self.covers[MAX_TRACKS:]
            self._gaps.append(UNREAD_TRACK)

    def _read_cover(self, stream: av.VideoStream) -> None:
        with self._open_container() as container:
            packet = next(self._iter_packets(container, container.streams[stream.index]))
            self.covers.append(bytes(packet) if packet else b"")

    def _check_declared_work(self, container: InputContainer) -> None:
        """Check the duration and the frame counts in the headers, or else in the packets."""
        streams = {
            track.stream_index: container.streams[track.stream_index] for track in self.tracks
        }
        seconds = max((float((x.duration or 0) * x.time_base) for x in streams.values()), default=0)
        frame_counts = {
            track: max(stream.frames, len(stream.index_entries))
            for track, stream in zip(self.tracks, streams.values(), strict=True)
        }
        pixel_count = sum(track.pixel_count * total for track, total in frame_counts.items())
        self._limits.check_video(seconds, sum(frame_counts.values()), pixel_count)
        if not (streams and container.format.name.startswith("matroska")):
            return
        # Matroska declares no frame count, and a browser's recording declares no duration either.
        self._limits.check_video((container.duration or 0) / av.time_base, 0, 0)
        areas = {track.stream_index: track.pixel_count for track in self.tracks}
        pixel_count, start = 0, (container.start_time or 0) / av.time_base
        with self._open_container() as container:
            packets = self._iter_packets(container, *(container.streams[i] for i in streams))
            for frame_count, packet in zip(count(1), filter(None, packets)):
                pixel_count += areas[packet.stream_index]
                seconds = (packet.pts or 0) * float(packet.time_base) - start
                self._limits.check_video(seconds, frame_count, pixel_count)

    def _iter_packets(
        self, container: InputContainer, *streams: av.stream.Stream
    ) -> Iterator[av.Packet[av.stream.Stream] | None]:
        """Yield the packets of `streams` up to the end or a read error, and then None."""
        packets = container.demux(*streams)
        while True:
            packet = None
            with self._record_damage():
                packet = next(packets, None)
            if packet is None:
                break
            if packet.is_corrupt:
                self._gaps.append(TRUNCATED)
            if packet.size:  # an empty packet would make a decoder ignore all later ones
                yield packet
        yield None

    def _count_frame(self, frame: av.VideoFrame, timestamp: float) -> None:
        """Apply the limits to the decoded `frame`, since headers can understate the work."""
        self._frame_count += 1
        self._pixel_count += frame.width * frame.height
        self._limits.check_video_frame(frame.width * frame.height)
        self._limits.check_video(timestamp, self._frame_count, self._pixel_count)
        if frame.is_corrupt:
            self._gaps.append(TRUNCATED)

    @contextmanager
    def _record_damage(self) -> Iterator[None]:
        """Turn an error that FFmpeg raises or logs in the block into a gap. A player continues."""
        with av.logging.Capture() as messages:
            try:
                yield
            except av.FFmpegError as error:
                if isinstance(error, MemoryError):
                    raise
                self._gaps.append(TRUNCATED)
        if messages:
            self._check_messages(text for _, _, text in messages)

    def _check_messages(self, messages: Iterable[str]) -> None:
        if not all(map(_HARMLESS_ERRORS.search, messages)):
            self._gaps.append(TRUNCATED)


def _is_cover(stream: av.VideoStream) -> bool:
    """Return whether `stream` is one attached image. A chapter track has both flags."""
    flags = stream.disposition & (Disposition.attached_pic | Disposition.timed_thumbnails)
    return flags == Disposition.attached_pic


def _create_decoder(stream: av.VideoStream) -> av.VideoCodecContext:
    decoder = stream.cctx
    has_alpha = any(key.lower() == "alpha_mode" for key in stream.metadata)
    if has_alpha and decoder.name in _ALPHA_DECODERS:
        decoder = cast(
            av.VideoCodecContext, av.CodecContext.create(_ALPHA_DECODERS[decoder.name], "r")
        )
    decoder.thread_count = 1
    decoder.options = dict(_DECODER_OPTIONS)
    return decoder


def _reject_reference(url: str, flags: int, options: dict[str, str]) -> None:
    raise ModerationError("damaged", "The video refers to another file, which is not opened.")
