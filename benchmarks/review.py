"""The time from a moderator's decision to the next image, with a short and a long queue."""

import os
import random
import re
import time
from contextlib import ExitStack, closing
from statistics import mean, median
from urllib.parse import parse_qsl

from benchmarks.harness import create_installation, print_table
from figleaf.database import jobs
from figleaf.database.schema import open_database
from figleaf.services import verdicts
from figleaf.settings import load_settings
from tests.database import reviews
from tests.database.complaints import file_complaint
from tests.servers import Postgres
from tests.service import KEY, Api

SIZES = (100, 100_000)
ROUNDS = 60
RARE = 5  # images with the rare reason: the newest, and the least risky
QUEUES = {  # the rare ones first, before the other rounds decide them
    "A rare reason, oldest first": "reason=gore",
    "A rare reason, riskiest first": "reason=gore&order=riskiest",
    "Oldest first": "",
    "Riskiest first": "order=riskiest",
    "Appeals, riskiest first": "case=appeal&order=riskiest",
    "Reports, oldest first": "case=report",
}


class ReviewSession:
    """An API process with `size` images in its queue, and a signed-in moderator."""

    def __init__(self, stack, size, postgres):
        stack.enter_context(create_installation())
        if postgres:
            os.environ["FIGLEAF_DATABASE_URL"] = postgres.create_database()
        self._database = stack.enter_context(closing(open_database(load_settings())))
        self._random = random.Random(1)
        for start in range(RARE, size, 1000):
            self._add(min(1000, size - start), rare=False)
        self._add(RARE, rare=True)
        if postgres:  # as autovacuum would have, while such a queue built up
            with self._database.read() as connection:
                connection.exec_driver_sql("ANALYZE")
        self._client = stack.enter_context(Api()).client
        self._client.post("/review/sign-in", data={"key": KEY})

    def _add(self, count, rare):
        with self._database.write() as connection:
            jobs.enqueue_jobs(connection, [reviews.build_upload() for _ in range(count)])
            lease = jobs.claim_jobs(connection, count)
            results = [
                reviews.build_result(
                    job, {"gore": 0.5} if rare else {"bare_skin": self._random.uniform(0.6, 1)}
                )
                for job in lease.jobs
            ]
            verdicts.finish_jobs(connection, lease, results)

    def add_cases(self, query, count):
        """Add `count` cases of the kind that `query` selects, if it selects one."""
        if kind := dict(parse_qsl(query)).get("case"):
            for _ in range(count):
                record = reviews.create_moderated_image(self._database, gore=0.99)
                file_complaint(self._database, record, kind, text="A user's words.")

    def measure_decision(self, query):
        """Return the milliseconds to allow an image and load the next page with its thumbnails."""
        page = self._client.get(f"/review?{query}").text
        shown, reserve = re.findall(r'data-id="(\w+)"', page)
        csrf = re.search(r'name="csrf" value="(\w+)"', page)[1]
        press = {"image_id": shown, "revision": 1, "action": "allow", "csrf": csrf}
        start = time.perf_counter()
        page = self._client.post(f"/review?{query}&keep={reserve}", data=press).raise_for_status()
        _, new = re.findall(r'data-id="(\w+)"', page.text)
        for kind in ("preview", "skin-map"):
            self._client.get(f"/review/pictures/{new}/{kind}").raise_for_status()
        seconds = time.perf_counter() - start
        self._add(1, rare="gore" in query)
        self.add_cases(query, 1)
        return 1000 * seconds


def run_benchmark(_data):
    rows = []
    for name in ("SQLite", "PostgreSQL"):
        with ExitStack() as stack:
            postgres = stack.enter_context(Postgres()) if name == "PostgreSQL" else None
            sessions = [ReviewSession(stack, size, postgres) for size in SIZES]
            for queue, query in QUEUES.items():
                for session in sessions:
                    session.add_cases(query, RARE)
                rounds = [
                    [session.measure_decision(query) for session in sessions] for _ in range(ROUNDS)
                ]
                short, long = zip(*rounds, strict=True)
                medians = (f"{median(each):.1f}" for each in (short, long))
                ratios = (f"{middle(long) / middle(short):.2f}" for middle in (median, mean))
                rows.append((name, queue, *medians, *ratios))
    sizes = (f"{size:,} waiting, ms" for size in SIZES)
    header = ("Database", "Queue", *sizes, "Ratio of medians", "Ratio of means")
    print_table("From a decision to the next picture", header, rows)
