"""An echo server for one client, which first sends it segments from all over the sequence space."""

import socket
import struct
import sys

address = sys.argv[1]
listener = socket.create_server((address, 7000))
print("listening", flush=True)
connection, (peer, port) = listener.accept()
data = connection.recv(4)
raw = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_TCP)
raw.bind((address, 0))
for sequence in range(0, 1 << 32, 1 << 30):
    segment = bytearray(struct.pack("!HHIIBBH14x", 7000, port, sequence, 0, 0x50, 0x10, 1000))
    summed = socket.inet_aton(address) + socket.inet_aton(peer) + struct.pack("!HH", 6, 30) + segment
    segment[16:18] = struct.pack("!H", -int.from_bytes(summed, "big") % 0xFFFF)
    raw.sendto(segment, (peer, 0))
connection.sendall(data)
