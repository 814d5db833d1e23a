"""Videos as a source of views: containers, rendering, selection, limits and damage."""

import io
import subprocess
import sys
from dataclasses import replace
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
import simplejpeg
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from benchmarks.wrappers import encode_image
from figleaf.core.errors import ModerationError
from figleaf.core.limits import DEFAULT_LIMITS
from figleaf.media import containers
from figleaf.media.decoders.video import VideoFile
from figleaf.media.stream import ViewStream
from figleaf.media.video import source
from tests.media.builders import build_box
from tests.media.videos import create_pan, create_scene, encode_video

SCENE, OTHER_SCENE = create_scene(0), create_scene(1)
FRAGMENTED = {"muxer_options": {"movflags": "frag_keyframe+empty_moov"}}
RECORDED = {"container": "webm", "codec": "libvpx", "muxer_options": {"live": "1"}}
CONTAINERS = {
    "MP4": {"muxer_options": {"movflags": "frag_keyframe"}},
    "MKV": {"container": "matroska"},
    "AVI": {"container": "avi"},
    "WEBM": RECORDED,
}


def decode_views(content, **limits):
    stream = ViewStream(content, replace(DEFAULT_LIMITS, **limits))
    return [view for view in stream if view.location.box is None], stream


def get_error_code(content, **limits):
    with pytest.raises(ModerationError) as exc_info:
        decode_views(content, **limits)
    return exc_info.value.reason.code


def measure_difference(pixels, expected):
    return cv2.absdiff(pixels, np.ascontiguousarray(expected)).mean()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *CONTAINERS.items(),
        ("MP4", FRAGMENTED),
        ("MP4", {"codec": "libsvtav1"}),
        ("MOV", {"container": "mov", "codec": "libx265", "pixel_format": "yuv420p10le"}),
        ("WEBM", {"container": "webm", "codec": "libvpx-vp9"}),
        ("3GP", {"container": "3gp", "codec": "mpeg4", "options": {"b": "2M"}}),
    ],
)
def test_one_inserted_frame_is_a_view_at_its_timestamp(name, options):
    frames = create_pan()
    frames[20] = OTHER_SCENE
    views, stream = decode_views(io.BytesIO(encode_video(frames, **options)))
    (inserted,) = (view for view in views if view.location.frame_index == 20)
    assert inserted.location.timestamp_seconds == pytest.approx(20 / 30, abs=0.002)
    assert measure_difference(inserted.pixels, OTHER_SCENE) < 8
    assert (stream.image.format, stream.gaps) == (name, ())
    assert stream.image.duration_seconds == pytest.approx(1.5, abs=0.01)
    assert len(views) < len(frames) / 2


@given(st.integers(1, 44), st.integers(0, 112), st.integers(0, 80))
def test_an_inset_in_one_frame_is_a_view(index, left, top):
    frames = [frame.copy() for frame in create_pan()]
    frames[index][top : top + 40, left : left + 48] = 205, 150, 125
    assert index in [view.location.frame_index for view in decode_views(encode_video(frames))[0]]


def test_a_static_video_has_one_view():
    assert len(decode_views(encode_video([SCENE] * 90))[0]) == 1


def test_a_slow_crossfade_reaches_its_last_image():
    frames = [cv2.addWeighted(SCENE, 1 - x, OTHER_SCENE, x, 0) for x in np.linspace(0, 1, 100)]
    assert measure_difference(decode_views(encode_video(frames))[0][-1].pixels, OTHER_SCENE) < 8


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_the_display_matrix_is_applied(quarter_turns, is_mirrored):
    def configure_stream(stream):
        stream.set_display_rotation(90 * quarter_turns, hflip=is_mirrored)

    (view,), _ = decode_views(encode_video([SCENE], configure_stream=configure_stream))
    expected = np.rot90(SCENE, quarter_turns)
    assert measure_difference(view.pixels, expected[:, ::-1] if is_mirrored else expected) < 5


def test_the_pixel_aspect_is_applied():
    def configure_stream(stream):
        stream.cctx.sample_aspect_ratio = Fraction(3, 2)

    (view,), stream = decode_views(encode_video([SCENE], configure_stream=configure_stream))
    assert (stream.image.width, view.pixels.shape[:2]) == (240, (120, 240))


@pytest.mark.parametrize(
    ("color_range", "transfer", "luma", "expected"),
    # The last two are the reference white of PQ and of HLG (ITU-R BT.2408).
    [(1, 1, 32, 19), (2, 1, 32, 32), (1, 16, 143, 255), (1, 18, 180, 255)],
)
def test_the_range_and_the_transfer_are_applied(color_range, transfer, luma, expected):
    file, planes = io.BytesIO(), np.full((96, 64), 128, np.uint8)
    planes[:64] = luma
    frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
    with av.open(file, "w", format="mp4") as output:
        stream = output.add_stream("libx264", 30, width=64, height=64)
        frame.color_range = stream.cctx.color_range = color_range
        frame.color_trc = stream.cctx.color_trc = transfer
        output.mux([*stream.encode(frame), *stream.encode(None)])
    assert decode_views(file)[0][0].pixels.mean() == pytest.approx(expected, abs=5)


def test_an_image_in_the_alpha_channel_is_visible():
    frame = np.dstack([np.zeros_like(SCENE), SCENE[..., 1]])
    video = encode_video([frame], container="webm", codec="libvpx-vp9", pixel_format="yuva420p")
    assert measure_difference(decode_views(video)[0][0].pixels[..., 0], 255 - SCENE[..., 1]) < 5


def test_every_track_has_views():
    views, _ = decode_views(encode_video([SCENE] * 3, [OTHER_SCENE] * 3))
    assert [view.location.label for view in views] == ["whole", "track 2"]
    assert measure_difference(views[1].pixels, OTHER_SCENE) < 5


@pytest.mark.parametrize(("format", "type_code"), [("JPEG", 13), ("PNG", 14), ("BMP", 27)])
def test_mp4_cover_art_has_a_view(format, type_code):
    file, image = encode_video([SCENE]), encode_image(Image.fromarray(OTHER_SCENE), format)
    cover = build_box(b"covr", build_box(b"data", type_code.to_bytes(4), bytes(4), image))
    metadata = build_box(b"hdlr", bytes(8), b"mdirappl", bytes(9)), build_box(b"ilst", cover)
    start = file.rindex(b"moov")
    movie = file[start + 4 :], build_box(b"udta", build_box(b"meta", bytes(4), *metadata))
    views, stream = decode_views(file[: start - 4] + build_box(b"moov", *movie))
    assert [view.location.label for view in views] == ["whole", "cover image 1"]
    assert not stream.gaps and measure_difference(views[1].pixels, OTHER_SCENE) < 5


@pytest.mark.parametrize("media_type", ["image/jpeg", "application/octet-stream"])
def test_a_cover_image_has_a_view(media_type):
    def configure_stream(stream):
        stream.container.add_attachment("cover", media_type, simplejpeg.encode_jpeg(OTHER_SCENE))

    views, stream = decode_views(
        encode_video([SCENE], container="matroska", configure_stream=configure_stream)
    )
    assert ([view.location.label for view in views], stream.gaps) == (
        ["whole", "cover image 1"],
        (),
    )
    assert measure_difference(views[1].pixels, OTHER_SCENE) < 5


def test_a_track_with_another_codec_is_an_error():
    video = encode_video([SCENE], container="matroska", codec="ffv1")
    assert get_error_code(video) == "unsupported_format"


@pytest.mark.parametrize("options", [{}, RECORDED])
def test_the_video_of_a_motion_photo_has_views(options):
    photo = simplejpeg.encode_jpeg(SCENE) + encode_video([OTHER_SCENE] * 30, **options)
    views, stream = decode_views(photo)
    assert [view.location.label for view in views] == ["whole", "video track 1"]
    assert (stream.image.format, stream.gaps) == ("JPEG", ())
    assert stream.image.duration_seconds == pytest.approx(1, abs=0.01)
    assert containers.contains_video(io.BytesIO(photo))
    assert len(decode_views(photo + b"\xff\xd9")[0]) == 2
    assert decode_views(photo[:-300])[1].gaps


@pytest.mark.parametrize("options", CONTAINERS.values(), ids=CONTAINERS)
def test_a_truncated_or_corrupt_video_is_an_error_or_has_a_gap(options):
    video = encode_video(create_pan(), **options)
    middle = len(video) * 3 // 4
    damaged = [video[: len(video) * percent // 100] for percent in range(5, 96, 10)]
    for content in [*damaged, video[:middle] + bytes(1500) + video[middle + 1500 :]]:
        try:
            assert decode_views(content)[1].gaps
        except ModerationError as error:
            assert error.reason.code in ("damaged", "unsupported_format")


@pytest.mark.parametrize("options", [*CONTAINERS.values(), FRAGMENTED])
@pytest.mark.parametrize(
    ("limit", "code"),
    [
        ({"max_video_seconds": 1}, "too_long"),
        ({"max_video_pixels": 160 * 120 * 44}, "too_much_work"),
        ({"max_video_bytes": 1000}, "too_large"),
        ({"max_pixels": 1000}, "too_many_pixels"),
    ],
)
def test_a_limit_is_checked_before_any_frame_is_decoded(monkeypatch, options, limit, code):
    monkeypatch.delattr(VideoFile, "iter_frames")
    assert get_error_code(encode_video(create_pan(), **options), **limit) == code


def test_the_limits_also_apply_if_the_headers_understate_the_work(monkeypatch):
    monkeypatch.setattr(VideoFile, "_check_declared_work", lambda *_: None)
    assert get_error_code(encode_video(create_pan()), max_video_pixels=100_000) == "too_much_work"


def test_views_beyond_the_budget_are_a_gap(monkeypatch):
    monkeypatch.setattr(source, "MAX_VIDEO_VIEWS", 5)
    views, stream = decode_views(encode_video(map(create_scene, range(20))))
    assert (len(views), [gap.code for gap in stream.gaps]) == (5, ["too_many_views"])


def test_ffmpeg_does_not_follow_a_playlist(tmp_path):
    (path := tmp_path / "other.mp4").write_bytes(encode_video([SCENE]))
    playlist = f"ffconcat version 1.0\nfile '{path}'\n".encode()
    assert get_error_code(playlist) == "unsupported_format"
    with pytest.raises(av.FFmpegError):
        VideoFile(io.BytesIO(playlist), DEFAULT_LIMITS, [])


def test_a_photo_does_not_import_pyav():
    code = (
        "import sys; from figleaf import pipeline as p;"
        "p.ModerationPipeline(p.ModelSet.load_bundled()); sys.exit('av' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_real_videos_are_read_completely(data):
    names = "libmphoto.jpeg", "photo-sg22-ultra.heic", "sample_MP.heic"
    paths = [*(data / "video").iterdir(), *(data / "formats/motion" / name for name in names)]
    for path in [*paths, data / "formats/animated/bird_burst.heic"]:
        if path.suffix in (".mp3", ".m4a"):
            with pytest.raises(ModerationError, match="is a sound file"):
                decode_views(path.read_bytes())
        else:
            _, stream = decode_views(path.read_bytes())
            assert (stream.gaps, stream.image.duration_seconds > 0) == ((), True), path.name


def test_an_avif_with_two_association_boxes_is_read(data):
    _, stream = decode_views((data / "odd/ordinary/two-ipma-boxes.avif").read_bytes())
    assert (stream.image.width, stream.gaps) == (360, ())
