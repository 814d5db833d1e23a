"""Images with text and QR codes, and the policies that read them."""

from pathlib import Path

import matplotlib
import numpy as np
import zxingcpp
from PIL import Image, ImageDraw, ImageFont

from figleaf.core.policy import Policy
from figleaf.core.text.rules import TextRule
from tests.media.images import create_texture

FONTS = Path(matplotlib.get_data_path(), "fonts", "ttf")
SCAM = TextRule("scam", ("free bitcoin",), ("prize.example",), ("phone", "email"))
POLICY = Policy("text", text_rules=(SCAM,))


def load_font(size, name="DejaVuSans"):
    return ImageFont.truetype(FONTS / f"{name}.ttf", size)


def draw_text(text, background=None, size=22, position=(12, 12)):
    """Return `background` with outlined `text`. The default one is allowed by its scores."""
    image = (background or create_texture(0, (260, 96))).copy()
    draw = ImageDraw.Draw(image)
    draw.text(position, text, "white", load_font(size), stroke_width=1, stroke_fill="black")
    return image


def create_qr_code(content, scale=4):
    code = zxingcpp.create_barcode(content, zxingcpp.BarcodeFormat.QRCode)
    return Image.fromarray(np.array(code.to_image(scale=scale))).convert("RGB")
