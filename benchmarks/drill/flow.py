"""A platform's side of the drill: it sends each upload until it is accepted."""

import hashlib
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count

import httpx
from sqlalchemy import select

from figleaf.broker.app import SUBMIT, create_app
from figleaf.database.tables import images
from figleaf.settings import load_settings
from tests.servers import wait_until
from tests.sites import StubServer, respond_with

CONNECTIONS = 4


@dataclass(frozen=True)
class Upload:
    id: str
    source: int
    sha256: str
    attempt_count: int


def send_upload(api, image_file, source):
    key = uuid.uuid4()
    content = image_file + key.bytes  # the same bytes twice would not be moderated twice
    tries = count(1)

    def try_upload():
        number = next(tries)
        response = api.client.post(
            "/v1/images", content=content, headers={"Idempotency-Key": key.hex}
        )
        if response.status_code == 503 and "Retry-After" in response.headers:
            return None
        assert response.is_success, f"{response.status_code}: {response.text}"
        return Upload(response.json()["id"], source, hashlib.sha256(content).hexdigest(), number)

    return wait_until(try_upload, 300, ignored_errors=[httpx.TransportError])


class UploadStream:
    """Sends `rate` uploads every second, until the block exits and `at_least` were accepted."""

    def __init__(self, api, sources, at_least, rate):
        self.accepted = []
        self._api, self._sources, self._at_least, self._rate = api, sources, at_least, rate
        self._ended = threading.Event()
        self._pool = ThreadPoolExecutor(CONNECTIONS + 1)

    def __enter__(self):
        self._running = self._pool.submit(self._run)
        return self

    def __exit__(self, *error):
        self._ended.set()
        with self._pool:
            self._running.result()

    def _run(self):
        while not self._ended.wait(1) or len(self.accepted) < self._at_least:
            first = len(self.accepted)
            self.accepted += self._pool.map(self._send, range(first, first + self._rate))

    def _send(self, number):
        source = number % len(self._sources)
        return send_upload(self._api, self._sources[source], source)


class TaskProducer:
    """Sends `figleaf.submit` tasks, and serves a distinct copy of `image` at each task's URL."""

    def __init__(self, image):
        self.contents = {}  # by external id, which is also the URL's path
        self.site = StubServer(
            lambda handler: respond_with(body=self.contents[handler.path[1:]])(handler)
        )
        self._image = image

    def send_tasks(self, task_count):
        with create_app(load_settings()) as app:
            for key in (uuid.uuid4() for _ in range(task_count)):
                self.contents[key.hex] = self._image + key.bytes
                app.send_task(
                    SUBMIT, (f"{self.site.url}/{key.hex}", key.hex, key.hex), queue=SUBMIT
                )

    def find_uploads(self, database):
        """Return an `Upload` of source 0 for each task. A lost one has the id "missing"."""
        query = select(images.c.external_id, images.c.id)
        with database.read() as connection:
            ids = dict(connection.execute(query).all())
        return [
            Upload(ids.get(key, "missing"), 0, hashlib.sha256(content).hexdigest(), 1)
            for key, content in self.contents.items()
        ]
