"""The thread that renews a client's lease while its own thread computes."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from ._errors import Error

# A heartbeat that has gone unanswered for this long gives way to a call that waits for it.
_PATIENCE_SECONDS = 1.0


class Heartbeats:
    """Also the lock on the connection, which heartbeats and the client's own calls share."""

    def __init__(self, interval: float, hang_timeout: float) -> None:
        self._interval, self._hang_timeout = interval, hang_timeout
        self._lock, self._is_wanted = threading.Lock(), False
        self._called = self._progressed = time.monotonic()
        # When the heartbeat that is under way began.
        self._beating: float | None = None

    def note_progress(self) -> None:
        self._progressed = time.monotonic()

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """For a call of the client's own."""
        self._is_wanted = True
        with self._lock:
            self._is_wanted = False
            try:
                yield
            finally:
                self._called = time.monotonic()

    def poll(self) -> None:
        """Is called while any call waits, and ends it by raising."""
        began = self._beating
        if self._is_wanted and began is not None and time.monotonic() - began > _PATIENCE_SECONDS:
            raise Error("the heartbeat gives way")

    @contextlib.contextmanager
    def running(self, beat: Callable[[], None]) -> Iterator[None]:
        ended = threading.Event()
        thread = threading.Thread(None, self._run, "paceline-heartbeat", (beat, ended), daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            # The collector may end a loop on any thread, and while that holds the lock.
            self._is_wanted = True

    def _run(self, beat: Callable[[], None], ended: threading.Event) -> None:
        while not ended.wait(self._interval / 2):
            now = time.monotonic()
            is_due = now - self._called >= self._interval / 2
            if is_due and now - self._progressed < self._hang_timeout:
                self._beat(beat)

    def _beat(self, beat: Callable[[], None]) -> None:
        if self._is_wanted or not self._lock.acquire(blocking=False):
            return
        try:
            self._beating = time.monotonic()
            # The client's next call finds out for itself.
            with contextlib.suppress(Error):
                beat()
        finally:
            self._beating = None
            self._lock.release()
