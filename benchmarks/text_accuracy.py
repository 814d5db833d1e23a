"""What OCR, QR decoding and text rules find, and how often they flag a plain photo."""

import io
import random
import re
from collections import Counter
from itertools import product

from PIL import Image, ImageDraw

from benchmarks.harness import read_photos
from figleaf.core.findings import OCR, QR_CODE
from figleaf.detectors.models import ModelSet
from figleaf.pipeline import ModerationPipeline
from tests.text.drawing import POLICY, SCAM, load_font

FONT_NAMES = (
    *("DejaVuSans", "DejaVuSans-Bold", "DejaVuSerif", "DejaVuSansMono"),
    *("STIXGeneral", "STIXGeneralBolIta", "cmss10"),
)
SIZES = 14, 18, 24, 32, 44
COLOURS = "white", "black", "yellow", "red", "cyan", "lime"
TEXTS = {
    "Phone numbers": ("(202) 555-0143", "Call +44 20 7946 0958", "06 12 34 56 78", "415-555-0132"),
    "Addresses": ("win.prize.example/go", "anna77@example.com", "Visit prize.example now"),
    "Keywords": ("FREE BITCOIN", "Get free bitcoin today", "Fr33 B1tcoin!"),
    "Prices, dates and order numbers": (
        *("Now $1,299.99", "14.03.2026 10:30", "Order #4829301756", "2026-03-14", "19.99 24.99"),
    ),
}


def read_labelled(directory):
    """Return the bytes and the label of each image in `directory`."""
    paths = sorted(path for path in directory.iterdir() if path.suffix != ".txt")
    return [(path.read_bytes(), path.with_suffix(".txt").read_bytes().decode()) for path in paths]


def count_words(label, text):
    """Count the words of three letters or more in `label`, and those that `text` has."""
    words = re.findall(r"[a-z]{3,}", " ".join(re.findall(r'"(.*)"', label)).lower())
    found = set(re.findall(r"[a-z]+", text.lower()))
    return Counter(
        total=len(words),
        read=sum(word in text.lower() for word in words),
        whole=sum(word in found for word in words),
    )


def draw_on_photo(photo, text, rng, has_outline):
    """Return `photo` as a JPEG with `text`, in a random font, size, colour and position."""
    image = Image.open(io.BytesIO(photo)).convert("RGB")
    font = load_font(rng.choice(SIZES), rng.choice(FONT_NAMES))
    font = font.font_variant(size=font.size * min(0.9 * image.width / font.getlength(text), 1))
    x = rng.uniform(0, image.width - font.getlength(text))
    position, colour = (x, rng.uniform(0, image.height - 1.3 * font.size)), rng.choice(COLOURS)
    outline = {"stroke_fill": "white" if colour == "black" else "black"}
    outline["stroke_width"] = has_outline * (1 + int(font.size) // 24)
    ImageDraw.Draw(image).text(position, text, colour, font, **outline)
    image.save(buffer := io.BytesIO(), "JPEG", quality=85)
    return buffer.getvalue()


def run_benchmark(data):
    pipeline, rng = ModerationPipeline(ModelSet.load_bundled()), random.Random(0)

    def read_texts(image_file, name):
        return pipeline.moderate(image_file, POLICY).verdict.findings.list_texts(name)

    def is_flagged(image_file):
        reasons = pipeline.moderate(image_file, POLICY).verdict.decision.reasons
        return any(reason.code == SCAM.name for reason in reasons)

    words = Counter()
    for image_file, label in read_labelled(data / "text" / "words"):
        words += count_words(label, " ".join(read_texts(image_file, OCR)))
    codes = [read_texts(x, QR_CODE) == [label] for x, label in read_labelled(data / "text" / "qr")]
    photos = read_photos(data, "everyday")
    print_counts("Words read", words["read"], words["total"])
    print_counts("Words read with their spaces", words["whole"], words["total"])
    print_counts("QR codes decoded", sum(codes), len(codes))
    for (name, texts), has_outline in product(TEXTS.items(), (True, False)):
        sample = photos[3::4] if has_outline else photos[1::4]
        drawn = [draw_on_photo(photo, rng.choice(texts), rng, has_outline) for photo in sample]
        style = "with an outline" if has_outline else "without one"
        print_counts(f"{name} flagged, {style}", sum(map(is_flagged, drawn)), len(drawn))
    print_counts("Plain photos flagged", sum(map(is_flagged, photos)), len(photos))


def print_counts(name, count, total):
    print(f"{name}: {count} of {total}, {count / total:.1%}", flush=True)
