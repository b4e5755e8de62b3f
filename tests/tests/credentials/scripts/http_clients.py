import os
import urllib.request

import httpx
import requests

url = "https://maps.example.net/"
headers = {"Authorization": f"Bearer {os.environ['MAPS_KEY']}"}

with urllib.request.urlopen(urllib.request.Request(url, headers=headers)) as response:
    print(response.read().decode(), end="")
print(requests.post(url, headers=headers, json={"key": "home"}).text, end="")
print(httpx.get(url, headers=headers).text, end="")
response = httpx.Client(http2=True).get(url, headers=headers)
print(response.text + response.http_version)
