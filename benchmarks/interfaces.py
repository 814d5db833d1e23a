"""The same photos through every interface of a service on Redis and PostgreSQL, beside `scan`.

The CPU time is that of Figleaf's processes, PostgreSQL and Redis, and not that of the clients.
"""

import http.client
import json
import os
import re
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import batched

import httpx
from celery import Celery
from sqlalchemy import func, select

from benchmarks import compat
from benchmarks.harness import (
    create_image_directory,
    create_installation,
    make_distinct,
    print_table,
    read_photos,
)
from benchmarks.reevaluation import measure_cpu
from benchmarks.sizing import get_cpu_seconds
from figleaf.database.schema import open_database
from figleaf.database.tables import images
from figleaf.settings import load_settings
from tests.servers import Postgres, Redis, wait_until
from tests.service import KEY, Serve

CLIENT_COUNT = 8
BATCH_SIZE = 20
IMAGE_COUNTS = {"sport": 600, "phone": 60}
SCAN_COUNT_FACTOR = 10  # so that the noise of two start-ups is small beside their difference
BYTES_TYPE = {"Content-Type": "application/octet-stream"}


class QuietHandler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_arguments):
        pass


@contextmanager
def serve_files(image_files):
    """Yield a loopback URL for each of `image_files`."""
    with create_image_directory(image_files) as directory:
        handler = partial(QuietHandler, directory=directory)
        server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
        server.socket.listen(128)
        threading.Thread(target=server.serve_forever).start()
        try:
            origin = f"http://127.0.0.1:{server.server_port}"
            yield [f"{origin}/{path.name}" for path in directory.iterdir()]
        finally:
            server.shutdown()


def build_batch_request(image_files):
    files = [("file", ("photo.jpg", image_file)) for image_file in image_files]
    request = httpx.Request("POST", "http://host", files=files)
    content_type = {"Content-Type": request.headers["Content-Type"]}
    return "/v1/batches", request.read(), compat.BEARER | content_type


def build_url_request(urls):
    body = json.dumps({"items": [{"url": url} for url in urls]})
    return "/v1/batches", body, compat.BEARER | {"Content-Type": "application/json"}


def sign_in(service):
    """Return the headers of a request from the upload page."""
    service.client.post("/review/sign-in", data={"key": KEY})
    token = re.search(r'name="csrf" value="(\w+)"', service.client.get("/review/try").text)[1]
    cookie = "; ".join(f"{name}={value}" for name, value in service.client.cookies.items())
    return BYTES_TYPE | {"Cookie": cookie, "X-CSRF-Token": token}


def send_requests(port, requests):
    def run_client(index):
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            for request in requests[index::CLIENT_COUNT]:
                connection.request("POST", *request)
                response = connection.getresponse()
                body = response.read()
                assert response.status in (200, 202), body

    with ThreadPoolExecutor(CLIENT_COUNT) as executor:
        list(executor.map(run_client, range(CLIENT_COUNT)))


def send_tasks(urls):
    with Celery(broker=os.environ["FIGLEAF_BROKER_URL"]) as app:
        for url in urls:
            app.send_task("figleaf.submit", [url, uuid.uuid4().hex], queue="figleaf.submit")


def iter_senders(service, create_files):
    """Yield each interface's name, and a function that sends new files, already encoded."""
    page_headers = sign_in(service)
    builders = {
        "`POST /v1/images`": lambda file: ("/v1/images", file, compat.BEARER),
        "The same with `?wait=`": compat.build_native_request,
        "OpenAI adapter": compat.build_openai_request,
        "Rekognition adapter": compat.build_rekognition_request,
        "The upload page": lambda file: ("/review/try", file, page_headers),
    }
    for name, build_request in builders.items():
        yield name, partial(send_requests, service.port, [*map(build_request, create_files())])
    requests = [*map(build_batch_request, batched(create_files(), BATCH_SIZE, strict=False))]
    yield f"Batches of {BATCH_SIZE} files", partial(send_requests, service.port, requests)
    with serve_files(create_files()) as urls:
        requests = [*map(build_url_request, batched(urls, BATCH_SIZE, strict=False))]
        yield f"Batches of {BATCH_SIZE} URLs", partial(send_requests, service.port, requests)
    with serve_files(create_files()) as urls:
        yield "The Celery task", partial(send_tasks, urls)


def count_verdicts(database):
    with database.read() as connection:
        return connection.scalar(select(func.count()).where(images.c.outcome != "error"))


def measure_interfaces(servers, database, image_files, count):
    """Yield each interface's name, its CPU milliseconds an image, and its images a second."""
    for name, send in iter_senders(servers[0], partial(make_distinct, image_files, count)):
        expected = count_verdicts(database) + count
        cpu_seconds, start = sum(map(get_cpu_seconds, servers)), time.perf_counter()
        send()
        wait_until(lambda expected=expected: count_verdicts(database) == expected)
        rate = count / (time.perf_counter() - start)
        yield name, (1000 * (sum(map(get_cpu_seconds, servers)) - cpu_seconds) / count, rate)


def measure_scan(image_files, count):
    """Return the same figures for `scan`, as the difference of two runs, without its start-up."""
    count *= SCAN_COUNT_FACTOR
    runs = []
    for size in count // 10, count + count // 10:
        with create_image_directory(make_distinct(image_files, size)) as directory:
            start = time.perf_counter()
            runs.append((measure_cpu("scan", "--json", directory)[0], time.perf_counter() - start))
    return 1000 * (runs[1][0] - runs[0][0]) / count, count / (runs[1][1] - runs[0][1])


def run_benchmark(data):
    photos = {name: read_photos(data, name) for name in IMAGE_COUNTS}
    photos["phone"] = [each for each in photos["phone"] if len(each) < compat.MAX_IMAGE_BYTES]
    with create_installation():
        results = {x: {"`scan`": measure_scan(photos[x], n)} for x, n in IMAGE_COUNTS.items()}
    with create_installation(), Redis() as redis, Postgres() as postgres:
        os.environ["FIGLEAF_BROKER_URL"] = redis.url
        os.environ["FIGLEAF_DATABASE_URL"] = postgres.create_database()
        with (
            Serve(workers=2, FIGLEAF_FETCH_ALLOW="127.0.0.1") as service,
            closing(open_database(load_settings())) as database,
        ):
            measure = partial(measure_interfaces, (service, postgres, redis), database)
            for name, count in IMAGE_COUNTS.items():
                list(measure(photos[name], CLIENT_COUNT))  # the first calls load code
                results[name] |= measure(photos[name], count)
    print_table(
        "Through each interface, on two cores",
        ["Interface", "Web photo, CPU ms", "Photos a second", "12 MP, CPU ms", "Photos a second"],
        [
            [name, *(f"{value:.1f}" for each in results.values() for value in each[name])]
            for name in results["sport"]
        ],
    )
