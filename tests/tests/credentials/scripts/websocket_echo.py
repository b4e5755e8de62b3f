import os

from websockets.sync.client import connect

headers = {"Authorization": f"Bearer {os.environ['MAPS_KEY']}"}
with connect("wss://maps.example.net/", additional_headers=headers, close_timeout=1) as socket:
    print(socket.recv())
