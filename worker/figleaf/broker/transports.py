"""Fixes to kombu's Redis and filesystem transports."""

import math
import os
import select
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import Empty
from typing import Any

from kombu.transport import filesystem, redis, virtual
from kombu.utils.json import dumps, loads
from redis import RedisError

PIPE_READ_BYTES = 4096


class QoS(redis.QoS):  # type: ignore[misc]
    """Keeps a worker consuming if Redis fails between a delivery and its acknowledgement.

    kombu frees the message's prefetch slot only if Redis accepted the acknowledgement. A worker
    with no free slot does not poll, so it never detects that it must reconnect, and stays idle.
    """

    def append(self, message: Any, delivery_tag: str) -> None:
        try:
            super().append(message, delivery_tag)
        except RedisError:  # BRPOP has removed the message, so raising would drop the only copy
            virtual.QoS.append(self, message, delivery_tag)

    def ack(self, delivery_tag: str) -> None:
        try:
            super().ack(delivery_tag)
        finally:
            virtual.QoS.ack(self, delivery_tag)

    def reject(self, delivery_tag: str, requeue: bool = False) -> None:
        try:
            super().reject(delivery_tag, requeue)
        finally:
            virtual.QoS.ack(self, delivery_tag)


def install_redis_qos() -> None:
    """Set `QoS` on kombu's class, because a `redis+socket://` URL overrides a custom transport."""
    redis.Channel.QoS = QoS


class Channel(filesystem.Channel):  # type: ignore[misc]
    """kombu's filesystem channel, with atomic writes, and reads that need no TMPDIR."""

    def _put(self, queue: str, payload: object, **_options: Any) -> None:
        # Readers take, in name order, the files whose name after the first dot is `QUEUE.msg`.
        temp_path = Path(self.data_folder_out, f"{time.time_ns()}_{uuid.uuid4().hex}")
        try:
            temp_path.write_text(dumps(payload))
            temp_path.rename(f"{temp_path}.{queue}.msg")
        except OSError as error:  # without the random file name, so that it is logged once
            raise OSError(error.errno, error.strerror, self.data_folder_out) from None
        finally:
            temp_path.unlink(missing_ok=True)
        with _open_pipe(self.control_folder) as pipes, suppress(BlockingIOError):
            for pipe in pipes:
                os.write(pipe, b"\0")

    def _get(self, queue: str) -> Any:
        # kombu moves the file to TMPDIR, and reports an empty queue if that fails.
        for path in sorted(Path(self.data_folder_in).iterdir()):
            if path.name.partition(".")[2] == f"{queue}.msg":
                with suppress(FileNotFoundError):  # another consumer removed it first
                    payload = path.read_bytes()
                    path.unlink()
                    return loads(payload)
        raise Empty


class Transport(filesystem.Transport):  # type: ignore[misc]
    """kombu's filesystem transport, whose consumer a named pipe wakes between two polls."""

    Channel = Channel

    def drain_events(self, connection: Any, timeout: float | None = None) -> None:
        """Deliver one message, or raise `TimeoutError`. kombu's loop sleeps between polls."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        with _open_pipe(self.client.transport_options["control_folder"]) as pipes:
            while True:
                with suppress(Empty):
                    self.cycle.get(self._deliver, timeout=timeout)
                    return
                if time.monotonic() >= deadline:
                    raise TimeoutError
                for pipe in select.select(pipes, [], [], self.polling_interval)[0]:
                    with suppress(BlockingIOError):  # another consumer read it first
                        os.read(pipe, PIPE_READ_BYTES)


@contextmanager
def _open_pipe(directory: Path | str) -> Iterator[list[int]]:
    """Yield the descriptor of the named pipe in `directory`, or none where pipes are unsupported.

    It is open for both reading and writing, so that neither end depends on the other.
    """
    path, pipes = Path(directory, "wake-up"), []
    with suppress(OSError):  # the consumers still poll
        if not path.is_fifo():
            os.mkfifo(path, 0o600)
        pipes.append(os.open(path, os.O_RDWR | os.O_NONBLOCK))
    try:
        yield pipes
    finally:
        for pipe in pipes:
            os.close(pipe)
