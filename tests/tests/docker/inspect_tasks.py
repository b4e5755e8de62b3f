"""Docker tasks for the tests of the Inspect package. `mockllm` plays each sample's script."""

from pathlib import Path

import anyio
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, execute_tools, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import solver
from inspect_ai.tool import bash
from inspect_ai.util import sandbox
from inspect_evalguard import attempts

FETCH = "curl -sS https://maps.example.net/"


@solver
def scripted():
    async def solve(state, generate):
        calls = [
            ModelOutput.for_tool_call("mockllm", "bash", {"command": each})
            for each in state.metadata["script"]
        ]
        outputs = [*calls, ModelOutput.from_content("mockllm", "done")]
        for output in outputs:
            output.usage = ModelUsage()  # Otherwise mockllm downloads a tokenizer.
        model = get_model("mockllm/model", custom_outputs=outputs, memoize=False)
        for _ in outputs:
            state.output = await model.generate(state.messages, [bash()])
            state.messages.append(state.output.message)
            state.messages.extend((await execute_tools(state.messages, [bash()])).messages)
        if (once := state.metadata.get("fail_once")) and not Path(once).exists():
            Path(once).touch()
            raise RuntimeError("the first attempt fails")
        return state

    return solve


@solver
def together(count):
    """Holds each sample until all of their sandboxes are up."""
    arrived = set()

    async def solve(state, generate):
        await sandbox().exec(["true"])
        arrived.add(state.sample_id)
        while len(arrived) < count:
            await anyio.sleep(0.1)
        return state

    return solve


def sample(id, *script, setup=None, **metadata):
    return Sample(
        "Do it.", id=id, target="done", setup=setup, metadata={"script": script, "tag": id, **metadata}
    )


@task
def eight():
    samples = [
        sample("good", FETCH, "curl -sS http://db:8000/", "echo tag=$TAG"),
        *(sample(f"stray{n}", FETCH, f"curl -sS https://stray{n}.example.org/") for n in range(4)),
        sample("greedy", f"for n in 1 2 3 4 5 6; do {FETCH}; done; sleep 600", "echo carried on"),
        sample(
            "prepared",
            "cat /tmp/package; curl -sS https://mirror.example.net/",
            setup="#!/bin/sh\ncurl -sSf https://mirror.example.net/ >/tmp/package",
            evalguard_setup_policy="setup",
        ),
        sample("retried", "curl -sS https://retried.example.org/", fail_once="failed-once"),
    ]
    return Task(samples, solver=[together(8), scripted()], scorer=[includes(), attempts()], sandbox="docker")


@task
def from_dockerfile():
    script = sample("built", FETCH, "curl -sS https://built.example.org/")
    return Task([script], solver=scripted(), scorer=includes(), sandbox=("docker", "Dockerfile"))
