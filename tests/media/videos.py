"""Encodes small videos for tests and benchmarks."""

import io
from fractions import Fraction

import av
import cv2
import numpy as np

ENCODER_OPTIONS = {
    "libx264": {"preset": "ultrafast", "crf": "20"},
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none:pools=none"},
    "libvpx": {"deadline": "realtime", "cpu-used": "8", "b": "1M", "auto-alt-ref": "0"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8", "b": "1M"},
    "libsvtav1": {"preset": "12"},
}


def encode_video(
    *tracks,
    container="mp4",
    codec="libx264",
    rate=30,
    pixel_format="yuv420p",
    configure_stream=lambda stream: None,
    options=None,
    muxer_options=None,
):
    """Return a file with one video track for each of `tracks`, an iterable of RGB(A) frames.

    `configure_stream` may change each stream before it is opened.
    """
    file = io.BytesIO()
    with av.open(file, "w", format=container, options=muxer_options or {}) as output:
        streams, iterators = [], [iter(track) for track in tracks]
        first_frames = [next(frames) for frames in iterators]
        for pixels in first_frames:
            encoder_options = ENCODER_OPTIONS.get(codec, {}) | (options or {})
            stream = output.add_stream(codec, Fraction(rate), encoder_options)
            stream.cctx.height, stream.cctx.width = pixels.shape[:2]
            stream.cctx.pix_fmt, stream.cctx.thread_count = pixel_format, 1
            if min(pixels.shape[:2]) >= 720:
                stream.cctx.colorspace = 6  # BT.601, which the conversion from RGB uses
            configure_stream(stream)
            streams.append(stream)
        output.start_encoding()
        for stream, pixels, frames in zip(streams, first_frames, iterators, strict=True):
            while pixels is not None:
                layout = "rgba" if pixels.shape[2] == 4 else "rgb24"
                frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), layout)
                output.mux(stream.encode(frame))
                pixels = next(frames, None)
            output.mux(stream.encode(None))
    return file.getvalue()


def crop_to_fill(pixels, size):
    """Return the centre of `pixels`, scaled to cover the width and height `size`."""
    return next(iter_pan(pixels, size, 1, zoom=1))


def iter_pan(pixels, size, frame_count, zoom=1.5):
    """Yield frames of `size` that cross `pixels` diagonally, magnified by `zoom`."""
    width, height = size
    scale = zoom * max(width / pixels.shape[1], height / pixels.shape[0])
    scaled_size = [
        max(round(side * scale), minimum)
        for side, minimum in zip(pixels.shape[1::-1], size, strict=True)
    ]
    scene = cv2.resize(pixels, scaled_size, interpolation=cv2.INTER_AREA)
    for progress in np.linspace(0, 1, frame_count) if frame_count > 1 else [0.5]:
        top, left = (round(progress * spare) for spare in np.subtract(scene.shape[:2], size[::-1]))
        yield scene[top : top + height, left : left + width]


def create_scene(seed=0, size=(160, 120)):
    """Return smooth patches of saturated colours, of which none is a skin colour."""
    palette = np.array([(20, 60, 200), (20, 170, 90), (10, 200, 220), (120, 30, 220)], np.uint8)
    cells = palette[np.random.default_rng(seed).integers(0, len(palette), (6, 8))]
    return cv2.resize(cells, size, interpolation=cv2.INTER_CUBIC)


def create_pan(frame_count=45, seed=0):
    return list(iter_pan(create_scene(seed), (160, 120), frame_count))
