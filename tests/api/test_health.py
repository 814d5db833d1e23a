from contextlib import closing

from figleaf.database import workers
from figleaf.database.connection import Database
from figleaf.detectors.models import ModelSet
from figleaf.settings import Settings
from tests.api.clients import build_auth_header, open_client, parse_problem, post_image, sqlite_only
from tests.servers import find_free_port


def test_the_service_is_ready_unless_every_worker_reports_a_problem(client, database):
    def send_heartbeat(name, problem):
        with database.write() as connection:
            workers.record_heartbeat(connection, name, problem)
        return client.get("/readyz")

    models = [model.id for model in ModelSet.load_bundled().members]
    no_workers = {"ready": 0, "problems": []}
    assert client.get("/readyz").json() == {"models": models, "workers": no_workers}
    assert parse_problem(send_heartbeat("a", "a bad model")) == (
        503,
        "no worker takes jobs: a bad model",
    )
    assert send_heartbeat("b", None).json()["workers"] == {"ready": 1, "problems": ["a bad model"]}


def test_unreachable_database_passes_liveness_and_fails_other_requests():
    url = f"postgresql://figleaf:SECRET@127.0.0.1:{find_free_port()}/away"
    with closing(Database(Settings(database_url=url))) as database, open_client(database) as client:
        assert client.get("/healthz").status_code == 200
        assert "figleaf_database_up 0" in client.get("/metrics").text
        for response in (
            client.get("/readyz"),
            client.post("/v1/images", content=b"bytes"),
            client.get("/v1/images", headers=build_auth_header("a stored key")),
        ):
            assert parse_problem(response) == (503, "the database is unavailable")
            assert int(response.headers["retry-after"]) > 0


@sqlite_only
def test_request_metrics_use_the_route_template_and_no_image_id(client):
    image_id = post_image(client)
    client.get(f"/v1/images/{image_id}")
    assert parse_problem(client.get(f"/{image_id}"))[0] == 404
    metrics = client.get("/metrics").text
    assert 'http_requests_total{method="GET",route="/v1/images/{id}",status="200"} 1' in metrics
    assert image_id not in metrics
