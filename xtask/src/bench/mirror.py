"""Fills the directory `site` with wheels, npm packages and a page, and `source` with files for git."""

import io
import json
import random
import sys
import tarfile
import zipfile
from pathlib import Path

HOST = sys.argv[1]
noise = random.Random(1).randbytes


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)


def wheel(name):
    file, info = f"{name}-1.0-py3-none-any.whl", f"{name}-1.0.dist-info"
    write(f"site/simple/{name}/index.html", f"<a href='{file}'>{file}</a>")
    with zipfile.ZipFile(f"site/simple/{name}/{file}", "w") as archive:
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
        archive.writestr(f"{name}/data", noise(1 << 20))


def package(name):
    about = {"name": name, "version": "1.0.0"}
    version = {**about, "dist": {"tarball": f"https://{HOST}/npm/{name}.tgz"}}
    document = {"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
    write(f"site/npm/{name}", json.dumps(document))
    with tarfile.open(f"site/npm/{name}.tgz", "w:gz") as archive:
        for file, content in (("package.json", json.dumps(about).encode()), ("data", noise(50_000))):
            entry = tarfile.TarInfo(f"package/{file}")
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


for number in range(50):
    wheel(f"p{number}")
for number in range(200):
    package(f"p{number}")
for number in range(100):
    write(f"site/{number}.js", f"// {noise(10_000).hex()}\nloaded += 1")
scripts = "".join(f"<script src='{number}.js'></script>" for number in range(100))
write(
    "site/index.html", f"<script>loaded = 0</script>{scripts}<script>document.write('n=' + loaded)</script>"
)
for number in range(1000):
    write(f"source/{number}", noise(50_000))
