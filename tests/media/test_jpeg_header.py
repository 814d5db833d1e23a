import io
from contextlib import suppress

import pytest
import simplejpeg
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from figleaf.media.decoders.jpeg import read_header


def encode_jpeg(mode="RGB", **options):
    file = io.BytesIO()
    Image.new(mode, (40, 30)).save(file, "JPEG", **options)
    return file.getvalue()


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("progressive", [False, True])
def test_header_matches_what_pillow_wrote(mode, progressive):
    profile = bytes(range(256)) * 600  # three segments
    thumbnail = b"Exif\0\0" + encode_jpeg()  # its markers must not be parsed as the main image's
    header = read_header(
        encode_jpeg(mode, progressive=progressive, icc_profile=profile, exif=thumbnail)
    )
    assert (header.size, header.channels, header.is_multiscan) == ((40, 30), len(mode), progressive)
    assert (header.profile, header.exif, header.index) == (profile, encode_jpeg(), None)


@pytest.mark.parametrize("padding", [b"\xff\xff", b"junk\xff\x00", b"\xff\xd0", b"\xff\xfe\0\0"])
def test_padding_between_segments_is_skipped(padding):
    assert read_header(encode_jpeg().replace(b"\xff\xc0", padding + b"\xff\xc0")).size == (40, 30)


def test_truncated_header_is_rejected():
    data = encode_jpeg()
    for length in range(read_header(data).end):
        with pytest.raises(SyntaxError, match="ends before"):
            read_header(data[:length])


@given(st.integers(2, 200), st.integers(0, 3), st.binary(max_size=4))
def test_parsed_size_equals_the_size_that_libjpeg_decodes(offset, dropped, added):
    damaged = encode_jpeg()[:offset] + added + encode_jpeg()[offset + dropped :]
    # simplejpeg raises KeyError for a subsampling mode that it has no name for.
    with suppress(SyntaxError, ValueError, KeyError):
        size = read_header(damaged).size
        assert simplejpeg.decode_jpeg_header(damaged, strict=False)[1::-1] == size
