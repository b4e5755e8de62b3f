"""A client of the evalguard agent's API."""

import os
import time
from pathlib import Path
from typing import Any

import anyio
import httpx

Json = dict[str, Any]

# Long enough for the agent to be restarted or upgraded.
_PATIENCE_SECONDS = 10


class AgentError(RuntimeError):
    """The agent refused a call, or could not be reached."""


async def call(method: str, path: str, body: Json | None = None) -> Any:
    socket = Path(os.environ.get("EVALGUARD_STATE_DIR") or "/var/lib/evalguard", "agent.sock")
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        # There is no TLS on this socket, and `verify` would load the system's roots for each call.
        transport = httpx.AsyncHTTPTransport(uds=str(socket), verify=False)
        try:
            async with httpx.AsyncClient(transport=transport, timeout=120, trust_env=False) as client:
                response = await client.request(method, f"http://agent{path}", json=body)
            break
        except httpx.TransportError as error:
            if time.monotonic() > deadline:
                raise AgentError(
                    f"cannot reach the evalguard agent at {socket}: start it, "
                    "and run Inspect as root or as a member of the agent's group"
                ) from error
            await anyio.sleep(0.2)
    if response.is_error:
        raise AgentError(f"evalguard: {response.json()['error']}")
    return response.json()
