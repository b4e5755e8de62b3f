"""The `evalguard` sandbox: Inspect's Docker sandbox, under guard.

It is a sandbox provider because hooks cannot fail closed: Inspect turns their exceptions into
warnings, and writes a sample's record before `on_sample_end`.
"""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import anyio
from inspect_ai.log._samples import sample_active
from inspect_ai.util import ExecResult, SandboxEnvironment, SandboxEnvironmentConfigType, sandboxenv
from inspect_ai.util._sandbox.docker.docker import DockerSandboxEnvironment

from . import agent, compose
from .agent import AgentError
from .guard import Guard

# Each holds a sample's Compose files, which are needed until its project is down.
_directories: list[Path] = []


@sandboxenv(name="evalguard")
class GuardedSandbox(DockerSandboxEnvironment):
    def __init__(self, docker: DockerSandboxEnvironment, guard: Guard) -> None:
        super().__init__(docker._service, docker._project, docker._working_dir)
        self.guard = guard

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        # Better now than after the images are built.
        await agent.call("GET", "/v1/jobs")
        await super().task_init(task_name, config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        guard = Guard(sample_active(), metadata)
        directory = Path(tempfile.mkdtemp(prefix="inspect-evalguard-"))
        _directories.append(directory)
        guarded = await compose.write_guarded(directory, config, metadata, guard.labels())
        services = await super().sample_init(task_name, str(guarded), metadata)
        try:
            await guard.check()
        except AgentError:
            await super().sample_cleanup(task_name, config, services, False)
            raise
        return {name: cls(each.as_type(DockerSandboxEnvironment), guard) for name, each in services.items()}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        guard = next(iter(environments.values())).as_type(cls).guard
        await super().sample_cleanup(task_name, config, environments, interrupted)
        # After an interruption, Inspect leaves the containers until the task ends.
        await (guard.record() if interrupted else guard.record_end())

    @classmethod
    async def task_cleanup(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool
    ) -> None:
        await super().task_cleanup(task_name, config, cleanup)
        while cleanup and _directories:
            shutil.rmtree(_directories.pop(), ignore_errors=True)

    async def exec(self, *args: Any, **kwargs: Any) -> ExecResult[str]:
        await self.guard.leave_setup()
        outcome: ExecResult[str] | Exception = RuntimeError("evalguard: the job's budget has tripped")

        async def watch(scope: anyio.CancelScope) -> None:
            nonlocal outcome
            try:
                await self.guard.wait_for_stop()
            except AgentError as error:
                outcome = error
            scope.cancel()

        async with anyio.create_task_group() as group:
            group.start_soon(watch, group.cancel_scope)
            try:
                outcome = await super().exec(*args, **kwargs)
            except Exception as error:  # Out of the group, it would be wrapped in an ExceptionGroup.
                outcome = error
            group.cancel_scope.cancel()

        await self.guard.check()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome
