"""A server that sends timed events, and a client that times those events."""

import socket
import ssl
import sys
import threading
import time

EVENTS = 2000


def serve(address, pem):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    listener = socket.create_server((address, 443))
    while True:
        connection, _ = listener.accept()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=answer, args=(context, connection), daemon=True).start()


def answer(context, connection):
    with context.wrap_socket(connection, server_side=True) as stream:
        stream.recv(16384)
        stream.sendall(
            b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n"
            b"Transfer-Encoding: chunked\r\nConnection: close\r\n\r\n"
        )
        for _ in range(EVENTS):
            time.sleep(0.0005)
            event = b"data: %d\n\n" % time.monotonic_ns()
            stream.sendall(b"%x\r\n%s\r\n" % (len(event), event))
        stream.sendall(b"0\r\n\r\n")


def listen(host):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    stream = context.wrap_socket(socket.create_connection((host, 443)), server_hostname=host)
    stream.sendall(f"GET /v1/events HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())
    delays = []
    for line in stream.makefile("rb"):
        if line.startswith(b"data: "):
            delays.append(time.monotonic_ns() - int(line[6:]))
        if len(delays) == EVENTS:
            break
    print(sorted(delays)[EVENTS * 99 // 100] / 1000)


if __name__ == "__main__":
    {"serve": serve, "listen": listen}[sys.argv[1]](*sys.argv[2:])
