"""What gcsfs itself raises for each answer of a server on loopback, and what we make of it."""

import asyncio
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kithara_lite import storage
from kithara_lite.errors import TemporaryError, UserError
from kithara_lite.formats.destination import Destination
from kithara_lite.formats.source import ModelSource


class Failing(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.status:  # else it hangs up
            self.send_error(self.server.status)

    def log_message(self, *arguments):
        pass


@pytest.mark.parametrize(
    ("status", "kind"),
    [(401, UserError), (403, UserError), *((status, TemporaryError) for status in (429, 502, 503, None))],
)
def test_a_bucket_s_failure_is_final_or_temporary_and_never_absence(monkeypatch, status, kind):
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    monkeypatch.setenv("GCSFS_NO_TELEMETRY", "1")
    gcsfs = pytest.importorskip("gcsfs.core")
    real_sleep = asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: real_sleep(0))  # gcsfs's own retries
    with ThreadingHTTPServer(("127.0.0.1", 0), Failing) as server:
        server.status = status
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        bucket = gcsfs.GCSFileSystem(token="anon", endpoint_url=f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(storage, "filesystem", lambda path: bucket)
        try:
            for use in (ModelSource("gs://b/model").fingerprint, Destination("gs://b/out").is_whole):
                with pytest.raises(UserError, match=r"Can't (use|reach) gs://b/") as caught:
                    use()
                assert type(caught.value) is kind
        finally:
            server.shutdown()
