"""Cloud Storage on loopback, for TensorFlow's own gs:// client. It can be read, not written.

That client knows only Google's hosts, so this is its HTTPS proxy, and answers in their place.
"""

import http.server
import json
import ssl
import subprocess
import threading
import urllib.parse
from pathlib import Path


class Emulator(http.server.ThreadingHTTPServer):
    """Serves the files below `root` as gs://bucket."""

    def __init__(self, root, scratch):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.bytes_sent, self.reads = Path(root), 0, 0
        self.counting = threading.Lock()
        key, certificate = scratch / "key.pem", scratch / "certificate.pem"
        request = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=gcs"
        )
        names = ["-addext", "subjectAltName=DNS:*.googleapis.com"]
        files = ["-keyout", key, "-out", certificate]
        subprocess.run([*request.split(), *names, *files], check=True, capture_output=True)
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(certificate, key)
        proxy = f"http://127.0.0.1:{self.server_port}"
        self.environment = {
            **dict.fromkeys(("https_proxy", "http_proxy", "HTTPS_PROXY", "all_proxy"), proxy),
            **dict.fromkeys(("no_proxy", "NO_PROXY"), ""),
            "CURL_CA_BUNDLE": str(certificate),
            # With these it asks neither for credentials nor for the metadata server.
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "NO_GCE_CHECK": "true",
        }
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, *_):
        """A reader that has had enough hangs up."""


class _Handler(http.server.BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_CONNECT(self):
        self.send_response(200)
        self.end_headers()
        with self.server.tls.wrap_socket(self.connection, server_side=True) as connection:
            _Handler(connection, self.client_address, self.server)

    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        path, query = urllib.parse.unquote(url.path), dict(urllib.parse.parse_qsl(url.query))
        if not path.startswith("/storage/v1/b/"):
            return self._content(self.server.root / path.removeprefix("/bucket/"))
        name = path.removeprefix("/storage/v1/b/bucket").removeprefix("/o")
        if not name:
            return self._answer(200, json.dumps(self._listing(query)).encode())
        file = self.server.root / name[1:]
        if name.endswith("/") or not file.is_file():
            return self._answer(404)
        facts = {"size": str(file.stat().st_size), "generation": "1"}
        return self._answer(200, json.dumps(facts | {"updated": "2026-01-01T00:00:00.0Z"}).encode())

    def _listing(self, query):
        prefix = query.get("prefix", "")
        folder = self.server.root / prefix
        found = (
            sorted(folder.glob("*" if "delimiter" in query else "**/*")) if folder.is_dir() else []
        )
        names = [(str(path.relative_to(self.server.root)), path.is_dir()) for path in found]
        return {
            "items": [{"name": name} for name, is_dir in names if not is_dir],
            "prefixes": [f"{name}/" for name, is_dir in names if is_dir and "delimiter" in query],
        }

    def _content(self, file):
        if not file.is_file():
            return self._answer(404)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        with open(file, "rb") as opened:
            opened.seek(first)
            content = opened.read(min(last + 1 - first, file.stat().st_size))
        with self.server.counting:
            self.server.bytes_sent += len(content)
            self.server.reads += 1
        return self._answer(206 if content else 416, content)

    def _answer(self, status, body=b""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
