"""What one upload costs each part of a service on Redis and PostgreSQL."""

import http.client
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from benchmarks.harness import (
    create_production_installation,
    make_distinct,
    print_table,
    read_photos,
    sum_cpu_seconds,
)
from figleaf.database import backlog
from figleaf.database.schema import open_database
from figleaf.settings import load_settings
from tests.servers import wait_until
from tests.service import KEY, Api, Worker

CLIENTS, EACH = 8, 300


def get_cpu_seconds(server):
    return sum_cpu_seconds(server.list_processes())


def send_uploads(port, image_files):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    for image_file in make_distinct(image_files, EACH):
        connection.request("POST", "/v1/images", image_file, {"Authorization": f"Bearer {KEY}"})
        response = connection.getresponse()
        assert response.status == 202, response.read()
        response.read()


def get_table_sizes(connection):
    tables = {name: f"pg_total_relation_size('{name}')" for name in ("skin_maps", "previews")}
    rest = f"pg_database_size(current_database()) - {' - '.join(tables.values())}"
    return connection.exec_driver_sql(f"SELECT {', '.join(tables.values())}, {rest}").one()


def run_benchmark(data):
    image_files, count = read_photos(data, "everyday"), CLIENTS * EACH
    with (
        create_production_installation() as postgres,
        closing(open_database(load_settings())) as database,
        database.read() as connection,
    ):
        empty = get_table_sizes(connection)
        with Api() as api, ThreadPoolExecutor(CLIENTS) as clients:
            before = get_cpu_seconds(api), get_cpu_seconds(postgres)
            list(clients.map(send_uploads, [api.port] * CLIENTS, [image_files] * CLIENTS))
            seconds = {"API": get_cpu_seconds(api) - before[0]}
        with Worker(workers=2):
            wait_until(lambda: not backlog.count_backlog(connection, "live"))
        seconds["PostgreSQL"] = get_cpu_seconds(postgres) - before[1]
        grown = [now - then for now, then in zip(get_table_sizes(connection), empty, strict=True)]
    kinds = ("Skin maps", "Previews", "Records, history and indexes")
    rows = [
        *((f"{name}, CPU", f"{1000 * each / count:.1f} ms") for name, each in seconds.items()),
        *((name, f"{each / count / 1000:.1f} kB") for name, each in zip(kinds, grown, strict=True)),
    ]
    print_table("For each web photo, sent one a request", ("Part", "Cost"), rows)
