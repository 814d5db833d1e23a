"""`figleaf submit`: sends items in concurrent batches, and reports their records in order."""

import asyncio
import secrets
from collections import deque
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from figleaf.client.address import ServiceAddress
from figleaf.client.connection import Connection, FormField
from figleaf.client.sources import Item, iter_items
from figleaf.client.url_list import URL_PREFIX
from figleaf.core.findings import BARE_SKIN, Reason
from figleaf.core.limits import Limits
from figleaf.core.verdict import build_public_verdict
from figleaf.runtime.terminal import escape_text, print_stderr
from figleaf.scanning.output import JsonLinesWriter, PublicVerdict, TableWriter, VerdictReporter

BATCH_ITEMS, BATCH_BYTES = 50, 8 * 2**20
MAX_CONCURRENT_BATCHES = 4
WAIT_SECONDS = 10  # of one long poll; well within a proxy's timeout

type ItemResult = PublicVerdict | Reason  # a record, or the reason why there is none


@dataclass(frozen=True)
class SubmitOptions:
    """The arguments of `figleaf submit`."""

    arguments: Sequence[str]  # files, directories, URLs and s3:// prefixes
    url_lists: Sequence[Path]
    policy: str
    backfill: bool
    wait: bool
    as_json: bool
    limits: Limits
    upload_options: dict[str, str]  # from `format_options`; a list's own cells override them


class _IdWriter(JsonLinesWriter):
    """Prints record ids, since there are no verdicts without `--wait`."""

    def add(self, source: Path | str, verdict: PublicVerdict) -> None:
        if "id" in verdict:
            print(verdict["id"], escape_text(source), sep="  ", flush=True)
        else:
            print_stderr(f"figleaf: {source}: {verdict['reasons'][0]['detail']}")


def submit_images(options: SubmitOptions, address: ServiceAddress) -> int:
    """Submit the images in `options`, print a line for each and a summary. Return the exit code."""
    is_countable = not options.url_lists and not any(map(URL_PREFIX.match, options.arguments))
    text_writer = TableWriter([BARE_SKIN]) if options.wait else _IdWriter()
    writer = JsonLinesWriter() if options.as_json else text_writer
    reporter = VerdictReporter(list(map(Path, options.arguments)) if is_countable else [], writer)
    with reporter.show_progress("Submitting"):
        rejected_count = asyncio.run(_submit_items(options, address, reporter))
    if options.wait or not reporter.outcomes:
        print_stderr(reporter.format_summary("Moderated"))
        return reporter.exit_code
    summary = f"Submitted {reporter.outcomes.total() - rejected_count:,}"
    if rejected_count:
        summary += f"; {rejected_count:,} not accepted"
    if reporter.skipped_count:
        summary += f"; {reporter.skipped_count:,} skipped as non-images"
    print_stderr(f"{summary}. With --wait, the verdicts are shown here.")
    return 2 if rejected_count else 0


async def _submit_items(
    options: SubmitOptions, address: ServiceAddress, reporter: VerdictReporter
) -> int:
    """Add each item's result to `reporter`, and return how many items got no record."""

    def iter_images() -> Iterator[Item]:
        for item in iter_items(options.arguments, options.url_lists, options.limits):
            if item:
                yield replace(item, options=options.upload_options | item.options)
            else:
                reporter.skipped_count += 1

    rejected_count = 0
    async with (
        Connection(address) as connection,
        aclosing(BatchSender(connection, options).send(iter_images())) as results,
    ):
        async for item, result in results:
            if isinstance(result, Reason):
                rejected_count += 1
                verdict = build_public_verdict(
                    "error", [result], None, sha256=None, policy=options.policy
                )
                reporter.add(item.source, verdict)
            else:
                reporter.add(item.source, result)
    return rejected_count


@dataclass(frozen=True)
class BatchSender:
    """Posts items to /v1/batches, up to MAX_CONCURRENT_BATCHES requests at a time."""

    connection: Connection
    options: SubmitOptions

    async def send(self, items: Iterable[Item]) -> AsyncGenerator[tuple[Item, ItemResult]]:
        """Yield each of `items` with its result, in input order."""
        tasks: deque[asyncio.Task[list[tuple[Item, ItemResult]]]] = deque()
        batches = _iter_batches(items)
        try:
            while True:
                while len(tasks) < MAX_CONCURRENT_BATCHES and (batch := next(batches, None)):
                    tasks.append(asyncio.create_task(self._process_batch(batch)))
                if not tasks:
                    return
                for result in await tasks.popleft():
                    yield result
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _process_batch(self, batch: Sequence[Item]) -> list[tuple[Item, ItemResult]]:
        valid_items = [item for item in batch if not item.error]
        results = iter(await self._post_batch(valid_items) if valid_items else ())
        return [(item, await self._poll_verdict(item.error or next(results))) for item in batch]

    async def _post_batch(self, batch: Sequence[Item]) -> list[ItemResult]:
        """Return a result for each item of `batch`, halving a batch that is too large."""
        option_names = {name for item in batch for name in item.options}
        response = await self.connection.request(
            "/v1/batches",
            [field for item in batch for field in self._build_fields(item, option_names)],
            policy=self.options.policy,
            lane="backfill" if self.options.backfill else "live",
            wait=WAIT_SECONDS if self.options.wait else 0,
        )
        if response.status == 413:  # the service's limit, or a proxy's lower one
            if len(batch) == 1:
                return [Reason("too_large", response.error_message)]
            half = len(batch) // 2
            return await self._post_batch(batch[:half]) + await self._post_batch(batch[half:])
        body = self.connection.require_body(response, "results")
        return list(map(_parse_result, body["results"]))

    def _build_fields(self, item: Item, option_names: Iterable[str]) -> list[FormField]:
        # Every item has an idempotency key, so a request whose response was lost can be retried.
        policy = self.options.policy
        key = item.compute_fingerprint(policy) if self.options.backfill else secrets.token_hex(16)
        return [
            ("url" if isinstance(item.content, str) else "file", item.content),
            ("external_id", item.external_id),
            ("idempotency_key", f"submit/{key}"),
            *((name, item.options.get(name, "")) for name in option_names),
        ]

    async def _poll_verdict(self, result: ItemResult) -> ItemResult:
        """With `--wait`, poll the record `result` until it is done. Otherwise return `result`."""
        while self.options.wait and isinstance(result, dict) and result["status"] != "done":
            path = f"/v1/images/{result['id']}"
            response = await self.connection.request(path, wait=WAIT_SECONDS)
            if response.status == 404:
                return Reason("erased", "the image was erased before it was moderated")
            result = self.connection.require_body(response, "status")
            if result["status"] == "queued":
                await self._check_workers()
        return result

    async def _check_workers(self) -> None:
        response = await self.connection.request("/readyz")
        if response.status == 200 and not response.body["workers"]["ready"]:
            self.connection.print_once("Waiting: no worker is running; `figleaf worker` starts one")


def _parse_result(result: dict[str, Any]) -> ItemResult:
    code = "too_large" if result["status"] == 413 else "refused"
    return result.get("record") or Reason(code, result["problem"]["detail"])


def _iter_batches(items: Iterable[Item]) -> Iterator[list[Item]]:
    """Group `items` within BATCH_ITEMS and BATCH_BYTES. A larger item forms its own batch."""
    batch: list[Item] = []
    size = 0
    for item in items:
        if batch and (len(batch) == BATCH_ITEMS or size + _get_size(item) > BATCH_BYTES):
            yield batch
            batch, size = [], 0
        batch.append(item)
        size += _get_size(item)
    if batch:
        yield batch


def _get_size(item: Item) -> int:
    """Return the bytes that `item` counts for in a batch. A video fills one."""
    return BATCH_BYTES if isinstance(item.content, Path) else len(item.content)
