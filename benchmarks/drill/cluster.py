"""One API and two worker hosts, with default settings, on either set-up."""

import os
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from unittest.mock import patch

from sqlalchemy import select

from benchmarks.harness import create_installation
from figleaf.core.errors import UnavailableError
from figleaf.database import workers
from figleaf.database.connection import Database
from figleaf.database.schema import open_database
from figleaf.database.tables import images
from figleaf.settings import load_settings
from tests.servers import S3, Postgres, Redis, Server, wait_until
from tests.service import Api, Worker

SET_UPS = ("defaults", "production")


@dataclass(frozen=True)
class Cluster:
    api: Api
    hosts: list[Worker]
    servers: dict[str, Server]
    database: Database

    def get_unfinished_jobs(self, statuses=("queued", "running")):
        """Return the lease of each job that has one of `statuses`, by id."""
        query = select(images.c.id, images.c.lease).where(images.c.status.in_(statuses))

        def read_jobs():
            with self.database.read() as connection:
                return [dict(connection.execute(query).all())]

        return wait_until(read_jobs, ignored_errors=[UnavailableError])[0]

    def is_ready(self):
        """Return whether a live process of every host has reported. Killed ones keep their rows."""
        with self.database.read() as connection:
            pids = {int(name.rpartition("/")[2]) for name in workers.get_live_workers(connection)}
        return all(
            pids & {child.pid for child in host.list_worker_processes()} for host in self.hosts
        )


@contextmanager
def start_cluster(set_up, site_url):
    with ExitStack() as stack:
        home = stack.enter_context(create_installation())
        servers = {}
        if set_up == "production":
            redis, postgres, s3 = (stack.enter_context(kind()) for kind in (Redis, Postgres, S3))
            servers = {"Redis": redis, "PostgreSQL": postgres, "the object store": s3}
            urls = {
                "FIGLEAF_BROKER_URL": redis.url,
                "FIGLEAF_DATABASE_URL": postgres.create_database(),
                "FIGLEAF_FETCH_ALLOW": site_url,
                "FIGLEAF_STORAGE_URL": "s3://figleaf/drill",
            }
            stack.enter_context(patch.dict(os.environ, urls | s3.variables))
        database = stack.enter_context(closing(open_database(load_settings())))
        # In production the hosts share nothing but the three URLs.
        homes = [str(home / name if servers else home) for name in ("api", "one", "two")]
        api = stack.enter_context(Api(FIGLEAF_HOME=homes[0]))
        hosts = [stack.enter_context(Worker(FIGLEAF_HOME=each)) for each in homes[1:]]
        service = Cluster(api, hosts, servers, database)
        wait_until(service.is_ready, 600)
        yield service
