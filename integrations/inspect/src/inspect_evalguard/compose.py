"""A sample's Compose file: the task's own, with every service bound to evalguard."""

import json
from pathlib import Path
from typing import Any

import yaml
from inspect_ai.util import SandboxEnvironmentConfigType
from inspect_ai.util._sandbox.docker.compose import compose_command
from inspect_ai.util._sandbox.docker.config import auto_compose_dir
from inspect_ai.util._sandbox.docker.docker import resolve_config_environment
from inspect_ai.util._sandbox.docker.util import ComposeProject

_INSPECT_SETTINGS = "x-inspect_docker_sandbox"


async def write_guarded(
    directory: Path,
    config: SandboxEnvironmentConfigType | None,
    metadata: dict[str, str],
    labels: dict[str, str],
) -> Path:
    """Writes, in `directory`, a Compose file that includes the task's and adds `labels` to it."""
    resolved = resolve_config_environment(config, metadata)
    variables = resolved.env if resolved else {}
    project = await ComposeProject.create(name=labels["evalguard.job"], config=config, env=variables)
    original = Path(str(project.config))
    if original.parent == auto_compose_dir().resolve():
        original = _adopt(original, directory, networked=config is None or isinstance(config, str))
        project.config = str(original)

    rendered = await compose_command(["config"], project=project, timeout=300)
    if not rendered.success:
        raise RuntimeError(f"cannot read {original}: {rendered.stderr}")
    model = yaml.safe_load(rendered.stdout)

    for name, service in model["services"].items():
        if service.get("runtime") not in (None, "runc", "evalguard"):
            raise RuntimeError(
                f"the service {name!r} asks for the runtime {service['runtime']!r}, so evalguard "
                "cannot guard it: remove its `runtime`"
            )
    # Naming the runtime makes Docker refuse the service where evalguard is not installed.
    binding = {"runtime": "evalguard", "labels": {k: v.replace("$", "$$") for k, v in labels.items()}}
    overlay = _write(directory / "overlay.yaml", {"services": dict.fromkeys(model["services"], binding)})
    return _write(
        directory / "compose.yaml",
        {
            "include": [{"path": [str(original), str(overlay)]}],
            # Compose takes no extension from an included file.
            _INSPECT_SETTINGS: model.get(_INSPECT_SETTINGS, {}),
            # Inspect sets only those metadata variables that this file names.
            "x-sample-metadata": list(variables),
        },
    )


def _adopt(generated: Path, directory: Path, networked: bool) -> Path:
    """Moves a file that Inspect generated. Its default of no network gives way to the policy."""
    model = yaml.safe_load(generated.read_text(encoding="utf-8"))
    generated.unlink()
    if networked:
        model["services"]["default"]["network_mode"] = "bridge"
    return _write(directory / "generated.yaml", model)


def _write(path: Path, model: dict[str, Any]) -> Path:
    path.write_text(json.dumps(model, indent=2, ensure_ascii=False), encoding="utf-8")
    return path
