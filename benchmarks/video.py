"""Video: the rate against bare decoding, memory by duration, and a live photo's latency."""

import hashlib
import http.client
import io
import os
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path

import av
import numpy as np
from PIL import Image

from benchmarks.harness import (
    create_installation,
    limit_cores,
    measure_call,
    print_table,
    read_photos,
)
from benchmarks.latency import measure_milliseconds, post_image
from figleaf.detectors.models import ModelSet
from figleaf.pipeline import ModerationPipeline
from figleaf.registry import catalog
from figleaf.settings import Settings
from tests.media.videos import encode_video, iter_pan
from tests.service import Serve

CACHE = Path(tempfile.gettempdir(), f"figleaf-benchmark-videos-{os.getuid()}")
SIZES = {"720p": ((1280, 720), "3M"), "1080p": ((1920, 1080), "6M")}
SHOT_COUNT, SHOT_FRAMES = 4, 90
ROUND_COUNT = 3
QUEUED_VIDEOS, LIVE_PHOTOS = 15, 30


def run_benchmark(data):
    """Set SIGLIP2_HOME to a home where `figleaf models pull siglip2` ran, to measure it too."""
    pipelines = {"Skin stack": ModerationPipeline(ModelSet.load_bundled())}
    if home := os.getenv("SIGLIP2_HOME"):
        models = catalog.load_active_models(Settings(home=home))
        pipelines["With `siglip2`"] = ModerationPipeline(models)
    paths = {name: create_video(data, *options) for name, options in SIZES.items()}
    with limit_cores(1):
        rows = [[name, *measure_rates(path, pipelines.values())] for name, path in paths.items()]
    print_table("Rate, as a fraction of bare decoding", ["Video", "Decoding", *pipelines], rows)

    rows = []
    for repeat_count in (1, 10):
        path = create_video(data, (640, 360), "1M", SHOT_COUNT * repeat_count)
        with ProcessPoolExecutor(1) as executor:
            megabytes = executor.submit(measure_peak_megabytes, path).result()
        rows.append([f"{SHOT_COUNT * repeat_count * SHOT_FRAMES // 30} s", megabytes])
    print_table("Peak memory at 360p", ["Duration", "MB"], rows)
    print_latency(data, paths["1080p"])


def print_latency(data, path):
    video = path.read_bytes()
    padded_videos = (video + b"\0\0\0\x0cfree" + n.to_bytes(4) for n in range(QUEUED_VIDEOS))
    with create_installation(), Serve(workers=2) as service:
        client = http.client.HTTPConnection("127.0.0.1", service.port)
        photos = read_photos(data, "everyday")[: LIVE_PHOTOS + 1]
        post_image(client, photos.pop())  # waits until a worker process has started
        urls = [
            service.client.post("/v1/images", content=x).headers["location"] for x in padded_videos
        ]
        client.close()  # the server may have closed the idle connection
        waits = []
        for photo in photos:
            waits.append(measure_milliseconds(partial(post_image, client, photo)))
            time.sleep(0.2)
        queued_count = sum(service.client.get(url).json()["status"] == "queued" for url in urls)
    assert queued_count, "the queue of videos ended before the measurement did"
    row = [f"{statistics.median(waits):.0f}", f"{max(waits):.0f}", queued_count]
    header = ["Median, ms", f"Worst of {LIVE_PHOTOS}, ms", "Videos still queued"]
    print_table("A live photo behind 1080p videos, on two workers", header, [row])


def create_video(data, size, bit_rate, shot_count=SHOT_COUNT):
    """Return the path of a cached H.264 video that cuts between pans over photos."""
    key = hashlib.sha256(repr((data, size, bit_rate, shot_count)).encode()).hexdigest()[:16]
    if not (path := CACHE / f"{key}.mp4").exists():
        photos = sorted((data / "photos/everyday").iterdir())[3::4][:shot_count]
        scenes = (np.asarray(Image.open(photo).convert("RGB")) for photo in photos)
        frames = chain.from_iterable(iter_pan(scene, size, SHOT_FRAMES) for scene in scenes)
        # The High profile with CABAC, B-frames and deblocking, as phones and platforms write it.
        options = {"preset": "superfast", "crf": "-1", "b": bit_rate}
        CACHE.mkdir(mode=0o700, exist_ok=True)
        path.write_bytes(encode_video(frames, options=options))
    return path


def decode_frames(content):
    """Decode the video `content` on one thread, and return its number of frames."""
    with av.open(io.BytesIO(content), "r") as container:
        container.streams.video[0].cctx.thread_count = 1
        return sum(1 for _ in container.decode(video=0))


def moderate_video(pipeline, content):
    verdict = pipeline.moderate(content).attach_thumbnails()
    assert verdict.findings and not verdict.findings.gaps


def measure_rates(path, pipelines):
    """Return the decoder's frame rate, and the median fraction of it for each of `pipelines`."""
    content, rounds = path.read_bytes(), []
    for _ in range(ROUND_COUNT):
        bare_seconds, frame_count = measure_call(decode_frames, content)
        seconds = [measure_call(moderate_video, pipeline, content)[0] for pipeline in pipelines]
        rounds.append([frame_count / bare_seconds, *(bare_seconds / each for each in seconds)])
    frame_rate, *fractions = map(statistics.median, zip(*rounds, strict=True))
    return [f"{frame_rate:.0f} frames/s", *(f"{fraction:.0%}" for fraction in fractions)]


def measure_peak_megabytes(path):
    with path.open("rb") as file:
        assert ModerationPipeline(ModelSet.load_bundled()).moderate(file).verdict.findings
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
