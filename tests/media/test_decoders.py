"""An image decodes to the same pixels regardless of how it was encoded."""

import io
import struct

import cv2
import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin

from benchmarks.formats import SAVERS, encode_heic, encode_jxl
from benchmarks.wrappers import encode_image
from figleaf.core.findings import ImageInfo
from figleaf.media.stream import decode_first_view
from tests.media.images import create_texture, decode_file, measure_distance

PHOTO = create_texture()
LEVELS = np.asarray(PHOTO)
LEVELS_16_BIT = LEVELS.astype(np.uint16) * 257


def encode_tiff(array, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, array, **{"photometric": "rgb"} | options)
    return file.getvalue()


def encode_10_bit_heic():
    file = io.BytesIO()
    pillow_heif.from_bytes("RGB;16", PHOTO.size, LEVELS_16_BIT.tobytes()).save(file, quality=80)
    return file.getvalue()


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("trailer", [b"", b"\0\0\0\x18datamp42" + bytes(range(256)) * 4])
def test_each_format_is_decoded_despite_trailing_data(name, trailer):
    stream = decode_file(SAVERS[name](PHOTO) + trailer)
    assert stream.image == ImageInfo(name.partition(",")[0], *PHOTO.size)
    assert len(stream.views) == 1 and not stream.gaps
    assert measure_distance(stream.views[0].pixels, PHOTO) < 4


@pytest.mark.parametrize("name", ["BMP", "TIFF"])
@pytest.mark.parametrize("size", [(1, 1), (37, 10), (1001, 603)])
def test_lossless_formats_give_the_pixels_of_a_png(name, size):
    image = PHOTO.resize(size)
    pixels, expected = (decode_first_view(SAVERS[x](image)) for x in (name, "PNG"))
    assert cv2.absdiff(pixels, expected).max() <= 1


VARIANTS = {
    "16-bit PNG": lambda: cv2.imencode(".png", LEVELS_16_BIT[..., ::-1])[1].tobytes(),
    "palette PNG": lambda: encode_image(PHOTO.convert("P"), "PNG"),
    "opaque RGBA PNG": lambda: encode_image(PHOTO.convert("RGBA"), "PNG"),
    "lossless WebP": lambda: encode_image(PHOTO, "WEBP", lossless=True, method=0),
    "JPEG with restarts": lambda: encode_image(PHOTO, restart_marker_rows=1),
    "JPEG in RGB": lambda: encode_image(PHOTO, keep_rgb=True),
    "JPEG with padding": lambda: encode_image(PHOTO).replace(b"\xff\xdb", b"\0\0\xff\xff\xdb", 1),
    "JPEG with broken EXIF": lambda: encode_image(PHOTO, exif=b"Exif\0\0MM\0*\xff\xff\xff\xff"),
    "JPEG with a broken profile": lambda: encode_image(PHOTO, icc_profile=b"nonsense" * 30),
    "JPEG in 4:1:1": lambda: cv2.imencode(
        ".jpg", LEVELS[..., ::-1], [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, 0x411111]
    )[1].tobytes(),
    "32-bit BMP": lambda: encode_image(PHOTO.convert("RGBA"), "BMP"),
    "16-bit TIFF": lambda: encode_tiff(LEVELS_16_BIT),
    "big-endian BigTIFF": lambda: encode_tiff(LEVELS, bigtiff=True, byteorder=">"),
    "tiled TIFF": lambda: encode_tiff(LEVELS, tile=(64, 64), compression="zlib"),
    "planar TIFF": lambda: encode_tiff(np.moveaxis(LEVELS, 2, 0), planarconfig="separate"),
    "planar 16-bit TIFF": lambda: encode_tiff(
        np.moveaxis(LEVELS_16_BIT, 2, 0), planarconfig="separate"
    ),
    "CMYK TIFF": lambda: encode_image(PHOTO.convert("CMYK"), "TIFF"),
    "Lab TIFF": lambda: encode_image(PHOTO.convert("LAB"), "TIFF"),
    "JPEG in TIFF": lambda: encode_image(PHOTO.convert("YCbCr"), "TIFF", compression="jpeg"),
    "10-bit HEIC": encode_10_bit_heic,
    "10-bit AVIF": lambda: cv2.imencode(
        ".avif", LEVELS_16_BIT[..., ::-1] >> 6, [cv2.IMWRITE_AVIF_DEPTH, 10]
    )[1].tobytes(),
    "lossless JPEG XL": lambda: encode_jxl(PHOTO, level=None, effort=1),
    "JPEG XL in a container": lambda: encode_jxl(PHOTO, usecontainer=True),
    "16-bit JPEG XL": lambda: encode_jxl(LEVELS_16_BIT),
    "10-bit JPEG XL": lambda: encode_jxl(LEVELS_16_BIT >> 6, level=None, bitspersample=10),
    "floating-point JPEG XL": lambda: encode_jxl(LEVELS / np.float32(255), transfer=13),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_bit_depth_and_layout_do_not_change_pixels(name):
    stream = decode_file(VARIANTS[name]())
    assert len(stream.views) == 1 and not stream.gaps
    assert measure_distance(stream.views[0].pixels, PHOTO) < 4


def test_jpeg_transcoded_to_jpeg_xl_is_decoded():
    file = bytes(imagecodecs.jpegxl_encode_jpeg(encode_image(PHOTO, quality=90)))
    assert measure_distance(decode_first_view(file), PHOTO) < 4


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_16_bit_grey_is_scaled_and_not_clipped(format):
    grey = PHOTO.convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    assert measure_distance(decode_first_view(encode_image(deep, format)), grey.convert("RGB")) < 1


@pytest.mark.parametrize("name", ["JPEG", "PNG", "WEBP", "AVIF", "HEIC", "TIFF"])
def test_every_exif_orientation_is_applied(name):
    for orientation in range(1, 9):
        stored = create_texture(size=(96, 64))
        exif = stored.getexif()
        exif[ExifTags.Base.Orientation] = orientation
        upright = ImageOps.exif_transpose(stored)
        stream = decode_file(SAVERS[name](create_texture(size=(96, 64)), exif=exif.tobytes()))
        assert (stream.image.width, stream.image.height) == upright.size, orientation
        assert measure_distance(stream.views[0].pixels, upright) < 8, orientation


@pytest.fixture(scope="module", params=["Display P3", "Adobe RGB (1998)"])
def profile(request, data):
    jpegs = (Image.open(io.BytesIO(p.read_bytes())) for p in data.glob("photos/everyday/*"))
    for image in (pillow_heif.open_heif(data / "formats/heif/arrow.heic"), *jpegs):
        if icc := image.info.get("icc_profile"):
            icc = ImageCms.ImageCmsProfile(io.BytesIO(icc))
            if icc.profile.profile_description == request.param:
                return icc
    raise LookupError(request.param)


@pytest.mark.parametrize("name", ["JPEG", "PNG", "WEBP", "AVIF", "HEIC", "TIFF"])
def test_a_wide_gamut_is_converted_to_srgb(name, profile):
    wide = ImageCms.profileToProfile(PHOTO, ImageCms.createProfile("sRGB"), profile)
    assert measure_distance(wide, PHOTO) > 4
    assert (
        measure_distance(
            decode_first_view(SAVERS[name](wide, icc_profile=profile.tobytes())), PHOTO
        )
        < 2.5
    )


@pytest.mark.parametrize("profile", ["Display P3"], indirect=True)
def test_h273_codes_are_used_without_a_profile(profile):
    wide = ImageCms.profileToProfile(PHOTO, ImageCms.createProfile("sRGB"), profile)
    wide.info.clear()
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"cICP", bytes([12, 13, 0, 1]))
    assert measure_distance(decode_first_view(encode_image(wide, "PNG", pnginfo=chunks)), PHOTO) < 1
    codes = {"color_primaries": 12, "transfer_characteristics": 13, "save_nclx_profile": True}
    assert measure_distance(decode_first_view(encode_heic(wide, **codes)), PHOTO) < 2.5


def test_png_gamma_is_applied():
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"gAMA", struct.pack(">I", 100_000))
    dark = PHOTO.point(lambda level: round(255 * (level / 255) ** 2.2))
    assert measure_distance(decode_first_view(encode_image(dark, "PNG", pnginfo=chunks)), PHOTO) < 3


def test_embedded_thumbnail_is_not_decoded_instead_of_the_image():
    large = create_texture(size=(640, 480))
    stream = decode_file(encode_heic(large, thumbnails=[320]), min_side=480)
    assert [view.detail.size for view in stream.views] == [large.size]
    with_thumbnail = encode_image(PHOTO, exif=b"Exif\0\0" + encode_image(create_texture(1)))
    assert measure_distance(decode_first_view(with_thumbnail), PHOTO) < 4
