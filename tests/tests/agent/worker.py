"""A job that does as it is told: one Python expression a line, answered with one line of JSON."""

import errno
import json
import os
import socket
import ssl
import sys
import threading
import time

held = {}
stop = threading.Event()
tallies = []


def outcome(action):
    """`ok`, or the name of the error."""
    try:
        action()
    except socket.gaierror as error:
        return "NXDOMAIN" if error.errno == socket.EAI_NONAME else "DNS"
    except TimeoutError:
        return "TIMEOUT"
    except OSError as error:
        return errno.errorcode.get(error.errno, type(error).__name__)
    return "ok"


def dial(host, port):
    connection = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    connection.settimeout(20)
    connection.connect((host, port))
    return connection


def exchange(connection, data=b"ping"):
    connection.sendall(data)
    if connection.recv(100) != data:
        raise OSError(errno.ECONNRESET, "closed")


def tcp(host, port):
    return outcome(lambda: exchange(dial(host, port)))


def udp(host, port):
    return outcome(lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"ping", (host, port)))


def lookup(name):
    return outcome(lambda: socket.getaddrinfo(name, None, socket.AF_INET))


def https(host, ca=None):
    """The status of a GET, or the name of the error."""
    status = []

    def get():
        tls = ssl.create_default_context(cafile=ca).wrap_socket(dial(host, 443), server_hostname=host)
        tls.sendall(f"GET / HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n".encode())
        status.extend(tls.makefile().readline().split()[1:2])

    result = outcome(get)
    return status[0] if status else result


def hold(name, host, port):
    return outcome(lambda: exchange(held.setdefault(name, dial(host, port))))


def use(name, data="ping"):
    return outcome(lambda: exchange(held[name], data.encode()))


def repeat(action, pause=0.0):
    """Does `action` over and over on a thread, until `finish`."""
    tally = {}

    def loop():
        while not stop.is_set():
            result = action()
            tally[result] = tally.get(result, 0) + 1
            time.sleep(pause)

    thread = threading.Thread(target=loop, daemon=True)
    tallies.append((thread, tally))
    thread.start()


def finish():
    """How often each `repeat` had each outcome."""
    stop.set()
    return [thread.join() or tally for thread, tally in tallies]


def http(connection, path="/v1/jobs"):
    """The response to a request on a connection to the API."""
    connection.sendall(f"GET {path} HTTP/1.1\r\nHost: evalguard\r\n\r\n".encode())
    return connection.recv(65536).decode()


def unix(path):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(path)
    return connection


print(os.getpid(), flush=True)
for line in sys.stdin:
    print(json.dumps(eval(line), default=repr), flush=True)
