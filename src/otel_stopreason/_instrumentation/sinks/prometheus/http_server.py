"""Serves one metrics port for all processes of a service. One process listens; the rest are on standby."""

import sys
import threading
from contextlib import suppress
from pathlib import Path
from wsgiref.simple_server import WSGIServer

from prometheus_client import CollectorRegistry, start_http_server

from otel_stopreason._instrumentation.sinks.prometheus.file_locks import FileLock

_STANDBY_POLL_SECONDS = 0.5


class SharedMetricsServer:
    """An HTTP server for `registry`. The process that holds a lock file in `directory` listens."""

    def __init__(self, registry: CollectorRegistry, host: str, port: int, directory: Path) -> None:
        self._registry, self._host, self._port, self._directory = registry, host, port, directory
        gevent_monkey = sys.modules.get("gevent.monkey")
        self._survives_fork = bool(gevent_monkey and gevent_monkey.is_module_patched("threading"))
        """gevent's threads keep running in a child. The master may never schedule its server thread."""
        self._initialize_state()

    def _initialize_state(self) -> None:
        self.is_started = False
        self._lock: FileLock | None = None
        self._server: WSGIServer | None = None
        self._standby_thread: threading.Thread | None = None
        self._close_event = threading.Event()

    def start(self) -> None:
        """Listen, or enter standby if another worker listens. Raises `OSError` if the port is in use."""
        self.is_started = True
        if not self._try_listen():
            self.start_standby()

    def start_standby(self) -> None:
        """Bind the port when the listening process exits."""
        self.is_started = True
        self._standby_thread = threading.Thread(
            target=self._poll_port, name="stopreason-standby", daemon=True
        )
        self._standby_thread.start()

    def _poll_port(self) -> None:
        while not self._close_event.wait(_STANDBY_POLL_SECONDS):
            with suppress(OSError):  # No signal handler runs on this thread.
                if self._try_listen():
                    return

    def _try_listen(self) -> bool:
        try:
            if self._try_lock():
                self._server = start_http_server(self._port, self._host, self._registry)[0]
                if self._survives_fork:  # Every process is notified of a connection, but only one accepts it.
                    self._server.socket.setblocking(False)
        finally:
            if not self._server:
                self._release_lock()
        return self._server is not None

    def _try_lock(self) -> bool:
        self._lock = FileLock(self._directory / f"stopreason-port{self._port}.lock")
        return self._lock.try_acquire()

    def _release_lock(self) -> None:
        lock, self._lock = self._lock, None
        if lock:
            lock.close()

    def move_lock(self, directory: Path) -> None:
        """Use a lock file in `directory`, which replaces a deleted directory."""
        self._directory = directory
        if self._server:
            self._release_lock()
            self._try_lock()

    def reset_after_fork(self) -> None:
        """Close the inherited descriptors, which does not affect the parent's server."""
        if not self._survives_fork:
            self._close_descriptors()
            self._initialize_state()

    def _close_descriptors(self) -> None:
        server, self._server = self._server, None
        if server:
            server.server_close()
        self._release_lock()

    def close(self) -> None:
        """Stop listening, or leave standby."""
        self._close_event.set()
        if self._standby_thread:
            self._standby_thread.join()
        if self._server:
            self._server.shutdown()
        self._close_descriptors()
