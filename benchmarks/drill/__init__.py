"""The fault drill: uploads flow while every part of the service is killed, paused or restarted.

It fails unless each accepted upload has exactly one verdict, equal to that of a run without faults.
"""

import time
from collections import Counter
from dataclasses import dataclass
from itertools import islice

from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import func, select

from benchmarks.drill import faults
from benchmarks.drill.cluster import SET_UPS, start_cluster
from benchmarks.drill.flow import TaskProducer, UploadStream, send_upload
from benchmarks.harness import print_table
from figleaf.database import records
from figleaf.database.tables import changes, images
from tests.servers import wait_until

UPLOADS, ROUNDS, RATE = 5000, 2, 25
SOURCES = 200
RECOVERY_SECONDS = 30
BROKEN = bytes(range(256))


@dataclass(frozen=True)
class Report:
    accepted: int
    retry_count: int  # requests that were rejected or cut off, and sent again
    outcomes: Counter
    injections: list[faults.Injection]
    violations: list[str]


def run_drill(set_up, sources, uploads, rounds, rate):
    """Inject every fault `rounds` times. Uploads continue until the last one, past `uploads`."""
    sources = [*sources, BROKEN]
    producer = TaskProducer(sources[0])
    with producer.site, start_cluster(set_up, producer.site.url) as service:
        baseline = [send_upload(service.api, source, n) for n, source in enumerate(sources)]
        wait_until(lambda: not service.get_unfinished_jobs())
        with UploadStream(service.api, sources, uploads, rate) as flow:
            injections = [
                faults.inject_fault(fault, service)
                for fault in faults.list_faults(service, producer) * rounds
            ]
        wait_until(lambda: not service.get_unfinished_jobs(), 600)
        accepted = flow.accepted + producer.find_uploads(service.database)
        with service.database.read() as connection:
            expected = [records.get_record(connection, each.id) for each in baseline]
            found = [(each, records.get_record(connection, each.id)) for each in accepted]
            violations = [
                f"{upload.id} {mismatch}"
                for upload, record in found
                if (mismatch := _find_mismatch(upload, record, expected[upload.source]))
            ]
        violations += _find_count_mismatches(service, len(baseline) + len(found))
    outcomes = Counter(record.outcome for _, record in found if record)
    return Report(
        len(found),
        sum(each.attempt_count - 1 for each, _ in found),
        outcomes,
        injections,
        violations,
    )


def _find_mismatch(upload, record, expected):
    if record is None:
        return "is lost"
    if (record.revision, record.sha256) != (1, upload.sha256):
        return f"has revision {record.revision} and SHA-256 {record.sha256}"
    actual_fields, expected_fields = (
        (each.outcome, each.reasons, each.findings) for each in (record, expected)
    )
    return (
        None
        if actual_fields == expected_fields
        else f"got {actual_fields}, and a run without faults gives {expected_fields}"
    )


def _find_count_mismatches(service, accepted):
    """Return a message for each count that differs from `accepted`: a duplicate or a loss."""
    with service.database.read() as connection:
        counts = {
            each.name: connection.scalar(select(func.count()).select_from(each))
            for each in (images, changes)
        }
    families = text_string_to_metric_families(service.api.client.get("/metrics").text)
    verdicts = next(each for each in families if each.name == "figleaf_verdicts")
    counts["/metrics"] = sum(sample.value for sample in verdicts.samples)
    return [f"{name} has {n} for {accepted} uploads" for name, n in counts.items() if n != accepted]


def run_benchmark(data):
    """Run the drill on each set-up, with JPEG photos from any directory `data`."""
    photos = sorted(data.rglob("*.jpg"))
    spread = islice(photos, 0, None, max(1, len(photos) // SOURCES))
    sources = [path.read_bytes() for path in spread]
    violations = []
    for set_up in SET_UPS:
        start = time.monotonic()
        report = run_drill(set_up, sources, UPLOADS, ROUNDS, RATE)
        print_table(
            f"{set_up}: {report.accepted} uploads accepted in {time.monotonic() - start:.0f} s, "
            f"{report.retry_count} requests repeated, {len(report.violations)} violations; "
            f"{dict(report.outcomes)}",
            ["Fault", "Affected uploads", "Seconds from its end to their last verdict"],
            [
                [each.fault, each.affected_count, f"{each.recovery_seconds:.1f}"]
                for each in report.injections
            ],
        )
        violations += report.violations + [
            f"{set_up}: recovery took {each.recovery_seconds:.0f} s after: {each.fault}"
            for each in report.injections
            if each.recovery_seconds > RECOVERY_SECONDS
        ]
    if violations:
        raise SystemExit("\n".join(["The drill failed:", *violations]))
