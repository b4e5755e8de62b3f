"""One attempt at one sample, as an evalguard job."""

import os
import secrets
from typing import Any

import anyio
from inspect_ai.event import SampleLimitEvent
from inspect_ai.log import transcript
from inspect_ai.log._samples import ActiveSample
from inspect_ai.util import LimitExceededError, store

from . import agent
from .agent import AgentError, Json

STORE_KEY = "evalguard"
"""The key, in a sample's store, of its job's report."""

_POLL_SECONDS = 0.5


class Guard:
    def __init__(self, sample: ActiveSample | None, metadata: dict[str, Any]) -> None:
        def setting(name: str) -> str | None:
            value = metadata.get(f"evalguard_{name}") or os.environ.get(f"EVALGUARD_{name.upper()}")
            return str(value).strip() if value else None

        self.job = f"inspect-{secrets.token_hex(8)}"
        self._sample = sample
        self._solving_policy = setting("policy") or "inspect"
        self._policy = setting("setup_policy") or self._solving_policy
        self._run = os.environ.get("EVALGUARD_RUN") or (sample and (sample.eval_set_id or sample.run_id))
        self._switching = anyio.Lock()
        self._store = store()
        self._recorded: list[Any] = []
        self._limit: LimitExceededError | None = None

    def labels(self) -> dict[str, str]:
        """The labels that make containers this job."""
        labels = {
            "evalguard.policy": self._policy,
            "evalguard.job": self.job,
            "evalguard.owner": str(os.getuid()),
        }
        return labels | ({"evalguard.run": self._run} if self._run else {})

    async def status(self) -> Json:
        """The job's status. Fails unless the job is guarded."""
        status: Json = await agent.call("GET", f"/v1/jobs/{self.job}")
        if status["ended"] or status["state"] not in ("enforcing", "tripped"):
            raise AgentError(f"evalguard: the sample's job {self.job} is not guarded")
        return status

    async def leave_setup(self) -> None:
        """Once the sample has started, puts the policy for solving in force."""
        async with self._switching:
            if self._policy != self._solving_policy and (not self._sample or self._sample.started):
                await agent.call("PUT", f"/v1/jobs/{self.job}/policy", {"policy": self._solving_policy})
                self._policy = self._solving_policy

    async def check(self) -> None:
        """Brings the sample's record up to date, and ends the sample if its job has tripped."""
        status = await self.status()
        progress = [status[key] for key in ("state", "connects", "requests", "denials", "lost")]
        # `--no-sandbox-cleanup` leaves no later chance to write the record.
        if progress != self._recorded:
            await self.record()
            self._recorded = progress
        if status["trip"] and (sample := self._solving()):
            self._end_as_limit(sample, status["trip"])

    async def wait_for_stop(self) -> None:
        """Returns when a trip should stop a running command: it ends the solving, or froze the job."""
        while True:
            await anyio.sleep(_POLL_SECONDS)
            trip = (await self.status())["trip"]
            if trip and (self._solving() or trip["action"] == "freeze"):
                return

    async def record(self) -> Json:
        """Puts the job's report, as it stands, into the sample's store."""
        report: Json = await agent.call("GET", f"/v1/jobs/{self.job}/report")
        self._store.set(STORE_KEY, report)
        return report

    async def record_end(self) -> None:
        """Records the final report of a job whose containers have been removed."""
        with anyio.move_on_after(30):
            while not (await agent.call("GET", f"/v1/jobs/{self.job}"))["ended"]:
                await anyio.sleep(0.05)
        # A retry starts with an empty store, and keeps the events of the attempt before it.
        transcript().info(await self.record(), source="evalguard")

    def _solving(self) -> ActiveSample | None:
        sample = self._sample
        return sample if sample and sample.started and not sample.solve_has_ended else None

    def _end_as_limit(self, sample: ActiveSample, trip: Json) -> None:
        if self._limit is None:
            whose = "run" if trip.get("run") else "sample"
            message = f"evalguard: the {whose}'s {trip['budget']} budget of {trip['limit']} tripped"
            limit = trip["limit"]
            self._limit = LimitExceededError("custom", value=limit, limit=limit, message=message)
            transcript()._event(SampleLimitEvent(type="custom", limit=limit, message=message))
            # A solver or tool can catch an exception, but not this cancellation.
            sample.limit_exceeded(self._limit)
        raise self._limit
