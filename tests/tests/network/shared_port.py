"""Listens on a port with SO_REUSEPORT. With `share`, steers each SYN at random, and connects."""

import contextlib
import ctypes
import select
import socket
import struct
import sys

PORT = 7000
SO_ATTACH_REUSEPORT_CBPF = 51

listener = socket.create_server(("", PORT), backlog=1000, reuse_port=True)
if sys.argv[1] == "serve":
    print("listening", flush=True)
    while True:
        listener.accept()
        print("accepted", flush=True)

# Load a random number, keep its lowest bit, and return that.
instructions = [(0x20, 0xFFFFF038), (0x54, 1), (0x16, 0)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", op, 0, 0, k) for op, k in instructions))
listener.setsockopt(socket.SOL_SOCKET, SO_ATTACH_REUSEPORT_CBPF, struct.pack("HP", 3, ctypes.addressof(code)))
clients = [socket.socket() for _ in range(200)]
for number, client in enumerate(clients, 1):
    client.setblocking(False)
    with contextlib.suppress(BlockingIOError, PermissionError):
        client.connect((f"127.0.0.{number}", PORT))
while select.select([listener], [], [], 1.5)[0]:
    listener.accept()
    print("own")
