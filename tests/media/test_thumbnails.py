import io

import numpy as np
from PIL import Image

from benchmarks.wrappers import encode_image
from figleaf.media import thumbnails
from tests.media.images import create_texture, decode_file


def test_map_thumbnail_is_quantised_to_16_levels():
    skin_map = np.arange(256, dtype=np.uint8).reshape(16, 16)
    levels = np.asarray(Image.open(io.BytesIO(thumbnails.encode_map_thumbnail(skin_map))), int)
    assert len(np.unique(levels)) == 16 and np.abs(levels - skin_map).max() <= 8


def test_a_preview_has_none_of_the_files_metadata():
    file = encode_image(create_texture(size=(1200, 900)), comment=b"private", xmp=b"private")
    preview = thumbnails.encode_preview(decode_file(file, min_side=900).views[0])
    assert b"private" not in preview
    assert Image.open(io.BytesIO(preview)).size == (512, 384)
