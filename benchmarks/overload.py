"""The API's memory and upload latency under 200 stalled or oversized requests, on loopback."""

import asyncio
import time
from contextlib import suppress
from itertools import cycle, islice

import psutil

from benchmarks.harness import create_installation, make_distinct, print_table, read_photos
from tests.service import KEY, Api

CONNECTION_COUNT = 200
SEND_TIMEOUT_SECONDS = 20
MIB = 2**20
FORM = "multipart/form-data; boundary=b"


def build_head(path, media_type, length=None, key=KEY):
    framing = f"Content-Length: {length}" if length else "Transfer-Encoding: chunked"
    return (
        f"POST {path} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {key}\r\n"
        f"Content-Type: {media_type}\r\n{framing}\r\n\r\n"
    ).encode()


def build_batch(disposition, content, count):
    part = b"--b\r\nContent-Disposition: form-data; %b\r\n\r\n%b\r\n" % (disposition, content)
    return build_head("/v1/batches", FORM, 60 * MIB) + part * count


def build_requests():
    """Return incomplete requests by name. Each is sent as far as it goes, and then stalls."""
    get = b"GET /docs/assets/swagger-ui-bundle.js HTTP/1.1\r\nHost: a\r\n"
    upload, file = ("/v1/images", "image/jpeg"), b'name="file"; filename="a"'
    return {
        "Headers, stalled": get + b"X: " + b"x" * 60_000,
        "Headers of 20 MiB": get + b"X: " + b"x" * 20 * MIB,
        "Pipelined, responses unread": (get + b"\r\n") * 10_000,
        "Raw body, no key": build_head(*upload, 100 * MIB, "unknown") + bytes(4 * MIB),
        "Raw body, 500 KiB sent": build_head(*upload, 100 * MIB) + bytes(500 * 1024),
        "Raw body, 4 MiB sent": build_head(*upload, 100 * MIB) + bytes(4 * MIB),
        "Chunked, trailer of 4 MiB": build_head(*upload) + b"1\r\nx\r\n0\r\nX: " + b"x" * 4 * MIB,
        "JSON": build_head("/v1/batches", "application/json", MIB) + b" " * (MIB - 1),
        "List import": build_head("/v1/lists/block/import", "text/plain", 16 * MIB)
        + bytes(15 * MIB),
        "Sign-in form": build_head("/review/sign-in", "application/x-www-form-urlencoded", 65_000)
        + b"x" * 64_000,
        "Batch, fields of 1 MB": build_batch(b'name="url"', b"x" * 10**6, 10),
        "Batch, fields of 16 kB": build_batch(b'name="url"', "🍃".encode() + b"x" * 16_000, 300),
        "Batch, files of 100 kB": build_batch(file, bytes(100_000), 99),
    }


async def send_request(port, request):
    """Return the open connection's writer."""
    _, writer = await asyncio.open_connection("127.0.0.1", port)
    with suppress(ConnectionError, TimeoutError):
        async with asyncio.timeout(SEND_TIMEOUT_SECONDS):
            for start in range(0, len(request), 2**18):
                writer.write(request[start : start + 2**18])
                await writer.drain()
    return writer


async def measure_overload(api, requests, images):
    """Upload throughout the flood, and for three seconds of the stall after it."""
    process, latencies, rejected_count, peak_bytes = psutil.Process(api.process.pid), [], 0, 0

    async def run_flood():
        flood = islice(cycle(requests), CONNECTION_COUNT)
        writers = await asyncio.gather(*(send_request(api.port, request) for request in flood))
        await asyncio.sleep(3)
        for writer in writers:
            writer.transport.abort()

    api.client.post("/v1/images", content=next(images))  # the first request loads modules
    task = asyncio.create_task(run_flood())
    while not task.done():
        start = time.perf_counter()
        response = await asyncio.to_thread(api.client.post, "/v1/images", content=next(images))
        latencies.append(time.perf_counter() - start)
        rejected_count += response.status_code != 202
        peak_bytes = max(peak_bytes, process.memory_info().rss)
        await asyncio.sleep(0.02)
    await task
    assert "Traceback" not in api.log(), api.log()[-3000:]
    return f"{peak_bytes / 1e6:.0f}", f"{max(latencies) * 1000:.0f}", rejected_count


def run_benchmark(data):
    cases = {name: [request] for name, request in build_requests().items()}
    cases["All of these, mixed"] = [request for (request,) in cases.values()]
    images = make_distinct(read_photos(data, "everyday"), 10**6)

    def measure_cases():
        for name, requests in cases.items():
            with create_installation(), Api() as api:
                yield [name, *asyncio.run(measure_overload(api, requests, images))]

    print_table(
        f"The API under {CONNECTION_COUNT} stalled or oversized requests",
        ["Requests", "Peak memory, MB", "Slowest upload, ms", "Uploads rejected"],
        measure_cases(),
    )
