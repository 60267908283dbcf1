"""A lock on S3, built on conditional writes. Its owner renews it periodically, so a killed job's lock expires."""

import logging
import threading
import time
import uuid
from contextlib import suppress
from typing import NamedTuple

from upath import UPath

from viewgraph.core.errors import Busy
from viewgraph.storage.s3 import get_s3_response

logger = logging.getLogger(__name__)

RENEWAL_INTERVAL_SECONDS = 2.0
EXPIRY_SECONDS = 30.0
LOST_RACE_STATUSES = {409, 412}  # a concurrent conditional write, and a failed precondition


class LockState(NamedTuple):
    etag: str
    content: bytes  # the owner's id, and a nonce that changes at each renewal


class Lease:
    """A context manager that holds the lock object at `path`. Entering it raises Busy if a running job holds it."""

    def __init__(self, path: UPath) -> None:
        self._path = path
        self._owner_id = uuid.uuid4().hex
        self._renewal_lock = threading.Lock()
        self._released = threading.Event()
        self._renewal_thread = threading.Thread(target=self._renew_until_released, daemon=True)

    def __enter__(self) -> Lease:
        self._write_state(self._wait_for_expiry())
        self._renewal_thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewal_thread.join()
        with suppress(Exception):  # a lock that cannot be deleted expires
            self.renew()
            self._path.fs.rm_file(self._path.path)

    def renew(self) -> None:
        """Renew the lease, or raise Busy if it expired and another job acquired it."""
        with self._renewal_lock:
            state = self._read_state()
            if not self._is_owner(state):
                raise self._make_busy_error()
            self._write_state(state)

    def _wait_for_expiry(self) -> LockState | None:
        """Return the state of an expired lock, or None if there is no lock. Raise Busy if its owner renews it.

        The lock is polled for changes, and carries no timestamp, because the clocks of machines differ.
        """
        state = self._read_state()
        start_time = time.monotonic()
        if state is not None:
            logger.info("%s is locked. Waiting up to %g s for the lock to expire.", self._path.parent, EXPIRY_SECONDS)
        while state is not None and time.monotonic() - start_time < EXPIRY_SECONDS:
            time.sleep(RENEWAL_INTERVAL_SECONDS / 2)
            current_state = self._read_state()
            if current_state not in (state, None):
                raise self._make_busy_error()
            state = current_state
        return state

    def _renew_until_released(self) -> None:
        while not self._released.wait(RENEWAL_INTERVAL_SECONDS):
            with suppress(Exception):  # the job's own calls of `renew` report a persistent failure
                self.renew()

    def _read_state(self) -> LockState | None:
        try:
            etag = self._path.fs.info(self._path.path, refresh=True)["ETag"]
            return LockState(etag, self._path.fs.cat_file(self._path.path))
        except FileNotFoundError:
            return None

    def _write_state(self, expected_state: LockState | None) -> None:
        """Write the lock object if it is still in `expected_state`, where None means absent. Otherwise raise Busy."""
        precondition = {"IfMatch": expected_state.etag} if expected_state else {"IfNoneMatch": "*"}
        content = f"{self._owner_id} {uuid.uuid4().hex}".encode()
        try:
            self._path.fs.pipe_file(self._path.path, content, **precondition)
        except OSError as error:
            # The client's retry of a write that had succeeded also fails the precondition.
            if self._is_owner(self._read_state()):
                return
            status, error_code = get_s3_response(error)
            was_deleted = expected_state is not None and status == 404 and error_code != "NoSuchBucket"
            if status in LOST_RACE_STATUSES or was_deleted or isinstance(error, FileExistsError):
                raise self._make_busy_error() from None
            raise

    def _is_owner(self, state: LockState | None) -> bool:
        return state is not None and state.content.startswith(self._owner_id.encode())

    def _make_busy_error(self) -> Busy:
        return Busy(f"Another job is writing {self._path.parent}.")
