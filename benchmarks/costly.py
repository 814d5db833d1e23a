"""The cost of files under 1 MB, as a fraction of a 200 MP HEIC photo's.

Each generated file is about the largest of its kind that Figleaf accepts.
"""

import struct
import subprocess
import sys
from functools import partial

from PIL import GifImagePlugin, Image, ImageDraw

from benchmarks.formats import encode_heic, encode_jxl
from benchmarks.harness import create_image_directory, print_table
from benchmarks.wrappers import encode_image

METER = """
import sys, time
from pathlib import Path
import psutil
from figleaf.detectors.models import ModelSet
from figleaf.pipeline import ModerationPipeline
from figleaf.runtime.cpu_limit import stop_child
pipeline, start = ModerationPipeline(ModelSet.load_bundled()), time.process_time()
outcome = pipeline.moderate(Path(sys.argv[1]).read_bytes()).verdict.decision.outcome
seconds, process = time.process_time() - start, psutil.Process()
statuses = [Path(f"/proc/{x.pid}/status").read_text() for x in [process, *process.children()]]
memory = sum(int(each.partition("VmHWM:")[2].split()[0]) for each in statuses)
stop_child()  # so that its time counts
print(outcome, seconds + sum(process.cpu_times()[2:4]), memory)
"""


def draw_page(mode, megapixels):
    """Return a flat page with two photo-like panels, so that it is decoded at several scales."""
    page = Image.new("RGBA", (1000, 1000), (240, 240, 240, 255))
    noise = Image.merge("RGB", [Image.effect_noise((12, 12), 60) for _ in range(3)])
    for left in (50, 550):
        page.paste(noise.resize((400, 400)).quantize(64).convert("RGBA"), (left, 100))
    ImageDraw.Draw(page).rectangle((0, 700, 1000, 1000), (20, 90, 200, 100))
    side = int(1000 * megapixels**0.5)
    return page.convert(mode).resize((side, side), Image.Resampling.NEAREST)


def encode_frames(format, mode, count, megapixels, **options):
    frames = [draw_page(mode, megapixels)]
    for index in range(1, count):
        frames.append(frames[0].copy())
        frames[-1].paste(frames[0].getpixel((0, frames[0].height - 1)), (index % 99, 0, 99, 1))
    return encode_image(frames[0], format, save_all=True, append_images=frames[1:], **options)


def encode_page(format, mode, megapixels, **options):
    return encode_image(draw_page(mode, megapixels), format, **options)


def build_gif(size, patches):
    """Return a GIF of `size`. Each of `patches` has an image, its position and Pillow's options."""
    parts = [b"GIF89a", struct.pack("<2H3x", *size)]
    for image, position, options in patches:
        parts += GifImagePlugin.getdata(
            image, position, include_color_table=True, duration=50, **options
        )
    return b"".join([*parts, b";"])


def build_screen_recording(frame_count):
    """Return a full HD GIF of a page on which a word is typed in each frame."""
    word = Image.new("L", (60, 24), 240)
    ImageDraw.Draw(word).text((0, 0), "word", 0, font_size=20)
    word = word.quantize(8)
    patches = [
        (word, (index % 30 * 60, 620 + index // 30 * 24), {}) for index in range(frame_count - 1)
    ]
    return build_gif((1920, 1080), [(draw_page("P", 1).resize((1920, 1080)), (0, 0), {}), *patches])


def pack_bits(*fields):
    """Return the values and widths in `fields` as bytes, from the lowest bit, as in JPEG XL."""
    bits = "".join(f"{value:0{width}b}" for value, width in reversed(fields))
    return int(bits, 2).to_bytes(-(-len(bits) // 8), "little")


def build_layered_jxl(side, layer_count, is_hidden=False):
    """Return a square JPEG XL still of `layer_count` blank layers, which no encoder here writes.

    If `is_hidden`, all but the last are reference frames, which libjxl does not report.
    """
    header = pack_bits((0, 1), (1, 2), (side - 1, 13), (1, 3), (3, 2))  # a size, and defaults
    # One leaf that predicts 0, and prefix codes of one symbol, so that a pixel takes no bits.
    code = (1, 1), (15, 4), (0, 1)
    tables = pack_bits((3, 2), (0, 1), (1, 1), (0, 2), *code, (0, 1), *code, (3, 2), (0, 2))
    group_count = (-(-side // 256)) ** 2
    sections = [tables] + [b"", b"", *[pack_bits((3, 4))] * group_count] * (group_count > 1)
    parts = [b"\xff\x0a", header]
    for index in range(layer_count):
        is_last = index == layer_count - 1
        modular = (0, 3), (1, 1), (0, 4), (1, 2), (0, 5)  # with groups of 256 px, and no blending
        saving = [(1, 1)] if is_last else [(0, 1), (0, 2), (0, 1)]
        if is_hidden and not is_last:
            modular, saving = ((4, 3), (1, 1), (0, 4), (1, 2), (0, 1)), [(0, 2), (1, 1)]
        parts.append(pack_bits(*modular, *saving, (0, 2), (1, 1), (0, 3)))
        parts += pack_bits(*((len(each) << 2, 12) for each in sections)), *sections
    return b"".join(parts)


# Each is near 1 MB, or near the budget in figleaf/media/cost.py.
FILES = {
    "PNG, 110 MP": partial(encode_page, "PNG", "RGB", 110),
    "PNG with alpha, 52 MP": partial(encode_page, "PNG", "RGBA", 52),
    "GIF, 58 MP": partial(encode_page, "GIF", "P", 58),
    "WebP with alpha, 40 MP": partial(encode_page, "WEBP", "RGBA", 40, quality=30, method=0),
    "AVIF, 40 MP": partial(encode_page, "AVIF", "RGB", 40, quality=30, speed=10),
    "JPEG, progressive, 47 MP": partial(encode_page, "JPEG", "RGB", 47, progressive=True),
    "HEIC, 30 MP": lambda: encode_heic(draw_page("RGB", 30)),
    "JPEG XL, 21 MP": lambda: encode_jxl(draw_page("RGB", 21), level=30),
    "APNG with alpha, 200 frames": partial(encode_frames, "PNG", "RGBA", 200, 0.24),
    "GIF, 1,700 frames": partial(encode_frames, "GIF", "P", 1700, 0.24, optimize=False),
    "GIF, 480 frames of a full HD screen": partial(build_screen_recording, 480),
    "JPEG XL, 40 layers of 4 MP": partial(build_layered_jxl, 2048, 40),
    "JPEG XL, 1,000 hidden frames of 4 MP": partial(build_layered_jxl, 2048, 1000, is_hidden=True),
}


def measure_file(file):
    """Return the outcome, CPU seconds and peak memory of moderating `file` in a new process."""
    with create_image_directory([file]) as directory:
        command = [sys.executable, "-c", METER, next(directory.iterdir())]
        outcome, seconds, memory = subprocess.check_output(command, text=True).split()
    return outcome, float(seconds), int(memory)


def run_benchmark(data):
    _, base_seconds, base_memory = measure_file((data / "formats/heif/200MP.heic").read_bytes())
    files = {path.name: path.read_bytes for path in sorted(data.glob("odd/costly/*"))} | FILES
    rows = []
    for name, create in files.items():
        outcome, seconds, memory = measure_file(file := create())
        ratios = f"{seconds / base_seconds:.2f}", f"{memory / base_memory:.2f}"
        rows.append([name, f"{len(file) / 1000:,.0f}", outcome, f"{seconds:.2f}", *ratios])
    title = f"Small files against 200MP.heic ({base_seconds:.1f} s, {base_memory // 1024:,} MB)"
    print_table(title, ("File", "kB", "Outcome", "CPU seconds", "CPU ratio", "Memory ratio"), rows)
