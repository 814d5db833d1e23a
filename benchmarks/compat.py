"""The OpenAI and Rekognition adapters beside `POST /v1/images?wait=`, in turns on one service."""

import base64
import http.client
import json
from collections import Counter, defaultdict
from functools import partial
from itertools import cycle, islice
from random import Random
from statistics import median

from benchmarks.harness import (
    create_installation,
    make_distinct,
    print_table,
    read_photos,
    sum_cpu_seconds,
)
from benchmarks.latency import measure_milliseconds
from figleaf.api.compat.rekognition import MAX_IMAGE_BYTES, TARGET
from tests.service import KEY, Serve

BEARER = {"Authorization": f"Bearer {KEY}"}


def build_native_request(image_file):
    return "/v1/images?wait=30", image_file, BEARER


def build_openai_request(image_file):
    url = f"data:image/jpeg;base64,{base64.b64encode(image_file).decode()}"
    body = {"input": [{"type": "image_url", "image_url": {"url": url}}]}
    return "/v1/moderations", json.dumps(body).encode(), BEARER


def build_rekognition_request(image_file):
    body = {"Image": {"Bytes": base64.b64encode(image_file).decode()}}
    headers = {
        "Authorization": f"AWS4-HMAC-SHA256 Credential={KEY}/20270101/x/rekognition/aws4_request",
        "X-Amz-Target": TARGET,
        "Amz-Sdk-Invocation-Id": image_file[-16:].hex(),
    }
    return "/", json.dumps(body).encode(), headers


BUILDERS = {
    "`POST /v1/images?wait=`": build_native_request,
    "OpenAI": build_openai_request,
    "Rekognition": build_rekognition_request,
}


def send_request(connection, request):
    connection.request("POST", *request)
    response = connection.getresponse()
    body = response.read()
    assert response.status == 200, body


def compare_protocols(service, image_files, round_count):
    """Yield a row for each protocol. Requests are encoded before they are timed."""
    connection = http.client.HTTPConnection("127.0.0.1", service.port)
    for build_request in BUILDERS.values():  # the first calls load code
        for image_file in make_distinct(image_files, 3):
            send_request(connection, build_request(image_file))
    processes, names = service.list_processes(), list(BUILDERS)
    cpu_times, latencies = Counter(), defaultdict(list)
    random = Random(0)
    for image_file in islice(cycle(image_files), round_count):
        copies = make_distinct([image_file], len(names))
        for name in random.sample(names, len(names)):
            send = partial(send_request, connection, BUILDERS[name](next(copies)))
            cpu_times[name] -= 1000 * sum_cpu_seconds(processes)
            latencies[name].append(measure_milliseconds(send))
            cpu_times[name] += 1000 * sum_cpu_seconds(processes)
    for name in names:
        yield [
            name,
            f"{cpu_times[name] / len(latencies[name]):.1f}",
            f"{cpu_times[name] / cpu_times[names[0]]:.2f}×",
            f"{median(latencies[name]):.1f}",
            f"{median(latencies[name]) / median(latencies[names[0]]):.2f}×",
        ]


def run_benchmark(data):
    phone_photos = [each for each in read_photos(data, "phone") if len(each) < MAX_IMAGE_BYTES]
    header = ["Protocol", "Service CPU", "Ratio", "Median latency", "Ratio"]
    with create_installation(), Serve(workers=1) as service:
        for title, image_files, round_count in (
            ("web photo", read_photos(data, "everyday"), 468),
            ("12 MP photo", phone_photos, 80),
        ):
            rows = list(compare_protocols(service, image_files, round_count))
            print_table(f"Milliseconds for a {title}", header, rows)
