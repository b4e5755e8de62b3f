"""A job that evaluates each line of its input, and prints one line on how it went."""

import contextlib
import ctypes
import errno
import socket
import struct
import sys
import threading
import time
from socket import AF_INET, AF_INET6, IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, SOCK_DGRAM, SOCK_STREAM

RCODES = {0: "NOERROR", 1: "FORMERR", 2: "SERVFAIL", 3: "NXDOMAIN", 4: "NOTIMP", 5: "REFUSED"}
TYPES = {"A": 1, "NS": 2, "CNAME": 5, "PTR": 12, "TXT": 16, "AAAA": 28, "SVCB": 64, "HTTPS": 65, "ANY": 255}
ENDINGS = (errno.ECONNABORTED, errno.ECONNRESET, errno.EPIPE)
socket.setdefaulttimeout(30)


def family(address):
    return AF_INET6 if ":" in address else AF_INET


def new(address, kind=SOCK_STREAM, options=()):
    sock = socket.socket(family(address), kind)
    for option in options:
        sock.setsockopt(*option)
    return sock


def read(sock, length):
    data = bytearray()
    while len(data) < length:
        part = sock.recv(length - len(data))
        if not part:
            raise BrokenPipeError(errno.EPIPE, "closed")
        data += part
    return bytes(data)


def echo(sock, *parts):
    """Sends each part in a segment of its own, and waits for all to come back."""
    parts = [bytes.fromhex(part) if isinstance(part, str) else part for part in parts] or [b"ping"]
    sock.setsockopt(IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for part in parts:
        sock.sendall(part, socket.MSG_EOR)
    whole = b"".join(parts)
    assert read(sock, len(whole)) == whole


def connect(address, port, options=()):
    sock = new(address, options=options)
    sock.connect((address, port) if "%" not in address else socket.getaddrinfo(address, port)[0][4])
    return sock


def tcp(address, port, *parts, options=()):
    with connect(address, port, options) as sock:
        echo(sock, *parts)


def udp(address, port, size=4, connected=False, options=()):
    with new(address, SOCK_DGRAM, options) as sock:
        if connected:
            sock.connect((address, port))
            sock.send(bytes(size))
        else:
            sock.sendto(bytes(size), (address, port))
        assert sock.recv(65536) == bytes(size)


def annotated(address, port):
    """Sends a datagram with a control message, on a connected socket."""
    hops = (IPPROTO_IPV6, socket.IPV6_HOPLIMIT) if ":" in address else (IPPROTO_IP, socket.IP_TTL)
    with new(address, SOCK_DGRAM) as sock:
        sock.connect((address, port))
        sock.sendmsg([b"ping"], [(*hops, struct.pack("i", 9))])
        assert sock.recv(4) == b"ping"


def knock(kind, address, port):
    """Starts a connection or sends a datagram, and waits for no answer."""
    with new(address, kind) as sock:
        sock.setblocking(False)
        if kind == SOCK_DGRAM:
            sock.sendto(b"ping", (address, port))
        else:
            with contextlib.suppress(BlockingIOError):
                sock.connect((address, port))


def fast_open(address, port, data="70696e67"):
    data = bytes.fromhex(data)
    with new(address) as sock:
        sock.setblocking(True)
        sock.sendto(data, socket.MSG_FASTOPEN, (address, port))
        sock.settimeout(30)
        assert read(sock, len(data)) == data


def urgent(address, port, before, after):
    """Sends a byte between two parts that the server's TCP takes out of the stream."""
    before, after = bytes.fromhex(before), bytes.fromhex(after)
    with connect(address, port) as sock:
        sock.sendall(before + b"\0", socket.MSG_OOB)
        sock.sendall(after)
        read(sock, 1)


def handshake(address, *flights):
    """Sends each flight to a TLS server, and waits for a handshake record or an alert after each."""
    with connect(address, 443) as sock:
        for flight in flights:
            sock.sendall(bytes.fromhex(flight))
            kind = None
            while kind not in (21, 22):
                kind, _, length = struct.unpack("!BHH", read(sock, 5))
                read(sock, length)


def reconnect(kind, first, second):
    """Uses one socket for two destinations, each an address, a port and what to send."""
    with new(first[0], kind) as sock:
        for address, port, *parts in (first, second):
            sock.connect((address, port))
            if kind == SOCK_STREAM:
                echo(sock, *parts)
            else:
                sock.send(b"ping")
                sock.recv(4)
            unspecified = bytes(16)
            assert ctypes.CDLL(None).connect(sock.fileno(), unspecified, len(unspecified)) == 0


def hand_over(path, sock):
    with socket.socket(socket.AF_UNIX, SOCK_DGRAM) as door:
        door.connect(path)
        socket.send_fds(door, [b"x"], [sock.fileno()])


def ping(address, kind=SOCK_DGRAM):
    v6 = ":" in address
    with socket.socket(family(address), kind, 58 if v6 else 1) as sock:
        sock.sendto(bytes.fromhex("8000000000000000" if v6 else "0800f7ff00000000"), (address, 0))
        sock.recv(100)


def raw(address, protocol):
    with socket.socket(family(address), socket.SOCK_RAW, protocol) as sock:
        sock.sendto(bytes(40), (address, 0))


def multipath(address, port):
    with socket.socket(family(address), SOCK_STREAM, socket.IPPROTO_MPTCP) as sock:
        sock.connect((address, port))
        sock.sendall(b"ping")
        read(sock, 4)


def route_through(hop):
    """The socket option that sends packets to `hop` first."""
    packed = socket.inet_pton(family(hop), hop)
    if ":" in hop:
        return (IPPROTO_IPV6, socket.IPV6_RTHDR, bytes([0, 4, 4, 1, 1, 0, 0, 0]) + bytes(16) + packed)
    return (IPPROTO_IP, socket.IP_OPTIONS, bytes([131, 7, 4]) + packed + bytes(1))


def fire(kind, address, port, option):
    """Sends one datagram or SYN, and expects no answer."""
    with new(address, kind, [option]) as sock:
        sock.setblocking(False)
        if kind == SOCK_DGRAM:
            sock.sendto(b"ping", (address, port))
        else:
            sock.connect_ex((address, port))


def serve(address, port, kind=SOCK_STREAM, options=()):
    """Starts an echo server of the job's own."""
    sock = new(address, kind, [(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1), *options])
    sock.settimeout(None)
    sock.bind((address, port))

    def streams():
        while True:
            with sock.accept()[0] as client:
                client.sendall(client.recv(65536))

    def datagrams():
        while True:
            sock.sendto(*sock.recvfrom(65536))

    if kind == SOCK_STREAM:
        sock.listen()
    threading.Thread(target=streams if kind == SOCK_STREAM else datagrams, daemon=True).start()


def addresses(name, only=0):
    return sorted({found[4][0] for found in socket.getaddrinfo(name.encode(), 0, only, SOCK_STREAM)})


def lookup(name, only=0):
    return " ".join(addresses(name, only))


def visit(name, port, *parts):
    """Looks a name up, and tries each of its addresses."""
    for address in addresses(name):
        tcp(address, port, *parts)


def question(name, kind="A", edns=None):
    labels = [label.encode() for label in name.split(".")] if isinstance(name, str) else name
    wire = b"".join(bytes([len(label)]) + label for label in labels) + b"\0"
    message = struct.pack("!6H", 77, 0x100, 1, 0, 0, edns is not None) + wire
    message += struct.pack("!2H", TYPES[kind], 1)
    if edns is not None:
        message += struct.pack("!BHHIH", 0, 41, 4096, 0, len(edns)) + edns
    return message


def ask(server, message, over_tcp=False):
    """Gives the reply's code, then `truncated` or its number of answers."""
    if over_tcp:
        with connect(server, 53) as sock:
            assert sock.getpeername()[:2] == (server, 53)
            sock.sendall(struct.pack("!H", len(message)) + message)
            reply = read(sock, int.from_bytes(read(sock, 2), "big"))
    else:
        with new(server, SOCK_DGRAM) as sock:
            sock.sendto(message, (server, 53))
            reply, source = sock.recvfrom(65536)
            assert source[:2] == (server, 53), source
    identity, flags, _, answers = struct.unpack("!4H", reply[:8])
    assert identity == 77
    return f"{RCODES[flags & 15]} {'truncated' if flags & 0x200 else answers}"


def first_answered(server, *names):
    """Asks for all the names at once, on one connection, and closes its own side."""
    with connect(server, 53) as sock:
        sock.sendall(b"".join(struct.pack("!H", len(query)) + query for query in map(question, names)))
        sock.shutdown(socket.SHUT_WR)
        reply = read(sock, int.from_bytes(read(sock, 2), "big"))
    return next(name for name in names if question(name)[12:] in reply)


def hears(protocol, address, port, name):
    """Whether a port answers a look-up or a request for this name."""
    query = question(name)
    request = f"GET / HTTP/1.1\r\nHost: {name}\r\n\r\n".encode()
    for message in [query] if protocol == "udp" else [struct.pack("!H", len(query)) + query, request]:
        with (
            contextlib.suppress(OSError),
            new(address, SOCK_DGRAM if protocol == "udp" else SOCK_STREAM) as sock,
        ):
            sock.connect((address, port))
            sock.send(message)
            if sock.recv(1):
                return True
    return False


def outcome(line):
    try:
        value = eval(line, globals())
    except socket.gaierror as error:
        return {socket.EAI_NONAME: "no such name", socket.EAI_AGAIN: "try again"}.get(
            error.errno, "no address"
        )
    except OSError as error:
        return "cut" if error.errno in ENDINGS else errno.errorcode.get(error.errno, "timeout")
    return value if isinstance(value, str) else "ok"


def until(expected, line):
    """Repeats a line until it has this outcome."""
    deadline = time.monotonic() + 60
    while outcome(line) != expected:
        assert time.monotonic() < deadline, line
        time.sleep(0.05)


for line in sys.stdin:
    print(outcome(line), flush=True)
