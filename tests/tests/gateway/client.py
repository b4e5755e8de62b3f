"""What the gateway's tests use inside the job to say exactly what they mean, byte for byte."""

import http.client
import socket
import ssl
import struct

MAPS = "maps.example.net"
DATA, HEADERS, RST_STREAM, SETTINGS, GOAWAY = 0, 1, 3, 4, 7


def connect(host=MAPS, port=443, name=None, alpn=None):
    """TLS on port 443, to `name` if that is given, and plain TCP on any other."""
    stream = socket.create_connection((host, port), timeout=100)
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if port != 443:
        return stream
    context = ssl.create_default_context()
    if alpn:
        context.set_alpn_protocols([alpn])
    return context.wrap_socket(stream, server_hostname=name or host)


def ask(stream, request):
    """Sends HTTP/1 text. Returns the status, and the gateway's reason if it gave one."""
    stream.sendall(request.encode("latin-1") if isinstance(request, str) else request)
    response = http.client.HTTPResponse(stream)
    response.begin()
    response.read()
    return f"{response.status} {response.getheader('evalguard-reason', '')}".strip()


def get(target="/", host=MAPS, method="GET", fields="", body=""):
    length = f"Content-Length: {len(body)}\r\n" if body else ""
    return f"{method} {target} HTTP/1.1\r\nHost: {host}\r\n{fields}{length}\r\n{body}"


def expect(wanted, request, **where):
    """Asks on a connection of its own."""
    with connect(**where) as stream:
        answer = ask(stream, request)
    assert answer == wanted, f"{request[:300]!r} got {answer!r}, not {wanted!r}"


def read_until(stream, text):
    seen = b""
    while text not in seen:
        more = stream.recv(65536)
        assert more, f"the stream ended with {seen[-300:]!r}, before {text!r}"
        seen += more
    return seen


def read_all(stream):
    """Reads up to the end, or a reset."""
    seen = b""
    try:
        while more := stream.recv(65536):
            seen += more
    except (ConnectionResetError, ssl.SSLError):
        pass
    return seen


class Http2:
    """A client that writes any fields that it is told to, and reads only bodies."""

    def __init__(self, **where):
        self.stream = connect(alpn="h2", **where)
        self.reader = self.stream.makefile("rb")
        self.stream.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + self.frame(SETTINGS, 0, 0, b""))
        self.last = -1

    @staticmethod
    def frame(kind, flags, stream, payload):
        return struct.pack("!I", len(payload))[1:] + struct.pack("!BBI", kind, flags, stream) + payload

    def request(self, path="/", host=MAPS, method="GET", fields=(), body=None):
        """The frames of a request on the next stream."""
        self.last += 2
        fields = [(":method", method), (":scheme", "https"), (":authority", host), (":path", path), *fields]
        block = b"".join(b"\0" + b"".join(bytes([len(t)]) + t.encode() for t in field) for field in fields)
        head = self.frame(HEADERS, 4 if body is not None else 5, self.last, block)
        return head if body is None else head + self.frame(DATA, 1, self.last, body)

    def answers(self, *requests):
        """Sends the requests at once. Returns each one's body, or "reset", in order."""
        self.stream.sendall(b"".join(requests))
        bodies, ended = {}, 0
        while ended < len(requests):
            head = self.reader.read(9)
            kind, flags, stream = struct.unpack("!BBI", head[3:])
            payload = self.reader.read(int.from_bytes(head[:3], "big"))
            assert kind != GOAWAY, payload
            if kind == SETTINGS and not flags:
                self.stream.sendall(self.frame(SETTINGS, 1, 0, b""))
            elif kind == RST_STREAM and payload != bytes(4) and stream > self.last - 2 * len(requests):
                bodies[stream], ended = "reset", ended + 1
            elif kind in (DATA, HEADERS):
                bodies[stream] = bodies.get(stream, "") + (payload.decode() if kind == DATA else "")
                ended += flags & 1
        return [bodies[stream] for stream in sorted(bodies)]
