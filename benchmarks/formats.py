"""Bytes to verdict for each format, at web size and at 12 MP. The tests use `SAVERS` too."""

import io
import subprocess
import sys
import time
from functools import partial
from itertools import product

import imagecodecs
import numpy as np
import pillow_heif
import psutil
from PIL import AvifImagePlugin, Image

from benchmarks.harness import (
    FIGLEAF,
    create_image_directory,
    create_installation,
    print_table,
    read_photos,
)
from benchmarks.wrappers import encode_image
from figleaf.detectors.models import ModelSet
from figleaf.media.stream import ViewStream
from figleaf.pipeline import ModerationPipeline

ROUNDS = 5


def encode_heic(image, **options):
    pillow_heif.register_heif_opener()
    return encode_image(image, "HEIF", quality=60, enc_params={"preset": "ultrafast"}, **options)


def encode_jxl(image, **options):
    options = {"level": 85, "effort": 3} | options
    return bytes(imagecodecs.jpegxl_encode(np.asarray(image), **options))


SAVERS = {
    "JPEG": partial(encode_image, quality=85),
    "JPEG, progressive": partial(encode_image, quality=85, progressive=True),
    "JPEG, CMYK": lambda image: encode_image(image.convert("CMYK"), quality=85),
    "PNG": partial(encode_image, format="PNG", compress_level=1),
    "WEBP": partial(encode_image, format="WEBP", quality=85, method=0),
    "GIF": partial(encode_image, format="GIF"),
    "AVIF": partial(encode_image, format="AVIF", speed=10),
    "HEIC": encode_heic,
    "JXL": encode_jxl,
    "BMP": partial(encode_image, format="BMP"),
    "TIFF": partial(encode_image, format="TIFF", compression="tiff_lzw"),
}


def get_child_seconds():
    """Return the CPU time of this process's children, in which JPEG XL is decoded."""
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


def decode_bare(name, file):
    """Decode `file` in full, on one thread, with the usual library for the format `name`."""
    if name == "HEIC":
        pillow_heif.open_heif(file)[0].load()
    elif name == "JXL":
        imagecodecs.jpegxl_decode(file, numthreads=1)
    else:
        Image.open(io.BytesIO(file)).load()


def measure_milliseconds(functions, files, rounds):
    """Return the median CPU time that each of `functions` takes for a file, measured in turns."""
    seconds = np.zeros((rounds, len(functions)))
    for round_index, (index, function) in product(range(rounds), enumerate(functions)):
        start = get_child_seconds() + time.process_time()
        for file in files:
            function(file)
        seconds[round_index, index] = time.process_time() + get_child_seconds() - start
    return 1000 * np.median(seconds, axis=0) / len(files)


def measure_scan(file):
    """Through a new interpreter, since a forked process would inherit this one's peak."""
    meter = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], capture_output=True); "
        "used = resource.getrusage(resource.RUSAGE_CHILDREN); "
        "print(f'{used.ru_utime + used.ru_stime:.1f}', used.ru_maxrss // 1024)"
    )
    with create_installation(), create_image_directory([file]) as directory:
        command = [sys.executable, "-c", meter, FIGLEAF, "scan", directory]
        return subprocess.check_output(command, text=True).split()


def run_benchmark(data):
    AvifImagePlugin.DEFAULT_MAX_THREADS = pillow_heif.options.DECODE_THREADS = 1
    pipeline = ModerationPipeline(ModelSet.load_bundled())
    sizes = [
        [Image.open(io.BytesIO(file)).convert("RGB") for file in files]
        for files in (read_photos(data, "everyday")[:20], read_photos(data, "phone")[:1])
    ]
    rows = []
    for name, save in SAVERS.items():
        rows.append([name])
        for images in sizes:
            files = [save(image) for image in images]
            assert pipeline.moderate(files[0]).verdict.findings
            functions = partial(decode_bare, name), lambda x: list(ViewStream(x)), pipeline.moderate
            bare, views, verdict = measure_milliseconds(functions, files, ROUNDS)
            rows[-1] += [f"{bare:.1f}", f"{views / bare:.2f}×", f"{verdict / bare:.2f}×"]
    ratios = "To views", "To verdict"
    header = ("Format", "Web size: bare, ms", *ratios, "12 MP: bare, ms", *ratios)
    print_table("A bare decode on one core, and Figleaf's time as a multiple of it", header, rows)
    huge = {
        "HEIC": (data / "formats/heif/200MP.heic").read_bytes(),
        "JPEG": encode_image(sizes[1][0].resize((16_320, 12_240), Image.Resampling.NEAREST)),
    }
    rows = [[name, *measure_scan(file)] for name, file in huge.items()]
    print_table(
        "`figleaf scan` of one 200 MP photo", ("Format", "CPU seconds", "Peak memory, MB"), rows
    )
