"""The Hugging Face hub, the one server that a check may reach.

It is asked for a model's configuration and tokenizer, and for the list of its files. What is
fetched goes into the hub's own cache, never into the project.
"""

from __future__ import annotations

import shutil
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shapecheck import sandbox
from shapecheck._compat.patches import Function, Patches
from shapecheck.integrations.weights import NOT_DOWNLOADED

if TYPE_CHECKING:
    from shapecheck.trace.script_session import ScriptSession

PATCHES = Patches(all_threads=True)  # a snapshot's files are fetched by a pool

# The configuration of a model that needs `trust_remote_code` is a Python class.
_FETCHED = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".spm", ".codes", ".vocab", ".py")
_DOWNLOADS = "huggingface_hub.file_download"


@PATCHES.replaces(f"{_DOWNLOADS}:_hf_hub_download_to_cache_dir")
def _download(session: ScriptSession, original: Function, **request: Any) -> Any:
    if sandbox.current() is None:
        return original(**request)
    repository, name = request["repo_id"], request["filename"]
    is_wanted = request["repo_type"] == "model" and name.endswith(_FETCHED)
    given, own = Path(request["cache_dir"]).absolute(), _own_cache()
    if not is_wanted or given != own:
        with suppress(FileNotFoundError):
            return original(**request | {"local_files_only": True, "force_download": False})
    if request["repo_type"] != "model":
        raise sandbox.RefusedError(f"a check downloads no data, and {repository} is not cached")
    if not is_wanted:
        return f"{NOT_DOWNLOADED}/{repository}/{name}"
    try:
        return sandbox.outside(partial(original, **request | {"cache_dir": str(own)}))
    finally:  # the caller goes on to look in the cache that it named, also for what is absent
        folder = sys.modules[_DOWNLOADS].repo_folder_name(repo_id=repository, repo_type="model")
        sandbox.mount(own / folder, given / folder)


@PATCHES.replaces(f"{_DOWNLOADS}:_hf_hub_download_to_local_dir")
def _download_to_folder(session: ScriptSession, original: Function, **request: Any) -> Any:
    target = Path(request["local_dir"], request["filename"])
    if sandbox.current() is None:
        return original(**request)
    if not target.is_file():
        del request["local_dir"]
        cached = vars(sys.modules[_DOWNLOADS])["_hf_hub_download_to_cache_dir"](**request)
        if cached.startswith(NOT_DOWNLOADED):
            return cached
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(Path(cached).resolve(), target)
    return str(target)


@PATCHES.replaces("huggingface_hub.hf_api:HfApi.model_info")
@PATCHES.replaces("diffusers.pipelines.pipeline_utils:model_info?")
def _describe(session: ScriptSession, original: Function, *args: Any, **kwargs: Any) -> Any:
    return sandbox.outside(partial(original, *args, **kwargs))


@PATCHES.replaces("huggingface_hub.hf_api:HfApi.list_repo_tree")
def _list_files(session: ScriptSession, original: Function, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("repo_type") not in (None, "model"):
        return original(*args, **kwargs)
    return iter(sandbox.outside(lambda: list(original(*args, **kwargs))))


def _own_cache() -> Path:
    """The configured one, unless that is within the project, as a script may have set it."""
    configured = Path(sys.modules["huggingface_hub.constants"].HF_HUB_CACHE).absolute()
    is_in_project = configured.is_relative_to(Path.cwd()) and not Path.home().is_relative_to(
        Path.cwd()
    )
    return Path.home() / ".cache" / "huggingface" / "hub" if is_in_project else configured
