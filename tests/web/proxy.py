"""A reverse proxy that adds the usual headers, with or without TLS, and can lose a reply."""

import http.client
import ssl
import subprocess
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_HOP_BY_HOP = ("connection", "transfer-encoding", "content-length")


def self_signed(folder):
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    files = ("-subj", "/CN=localhost", "-keyout", key, "-out", certificate)
    subprocess.run([*request.split(), *files], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    return tls


class Proxy(ThreadingHTTPServer):
    replies_to_drop = 0  # so many POSTs get through, but their connections close with no reply

    def __init__(self, upstream_port, tls):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream_port, self.scheme = upstream_port, "https" if tls else "http"
        self.url = f"{self.scheme}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, True, do_handshake_on_connect=False)

    def handle_error(self, request, client_address):
        """Browsers open connections that they never use, and hang up on others."""


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        added = {"x-forwarded-for": self.client_address[0], "x-forwarded-proto": proxy.scheme}
        with closing(http.client.HTTPConnection("127.0.0.1", proxy.upstream_port)) as upstream:
            upstream.request(self.command, self.path, body, dict(self.headers) | added)
            reply = upstream.getresponse()
            content = reply.read()
        if self.command == "POST" and proxy.replies_to_drop:
            proxy.replies_to_drop -= 1
            self.close_connection = True
            return
        self.send_response_only(reply.status)
        for name, value in reply.getheaders():
            if name.lower() not in _HOP_BY_HOP:
                self.send_header(name, value)
        self.send_header("content-length", len(content))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_GET


@contextmanager
def proxy_to(port, tls=None):
    with Proxy(port, tls) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,)).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
