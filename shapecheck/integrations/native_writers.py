"""Libraries that open files in native code, which must be told where the sandbox keeps them."""

from __future__ import annotations

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from shapecheck import sandbox
from shapecheck._compat.patches import Function, Patches

if TYPE_CHECKING:
    from shapecheck.trace.script_session import ScriptSession

PATCHES = Patches(all_threads=True)


@PATCHES.replaces("tokenizers:Tokenizer.from_file", "pyarrow:memory_map?")
def _read(session: ScriptSession, original: Function, *args: Any, **kwargs: Any) -> Any:
    return original(*map(sandbox.readable, args[:1]), *args[1:], **kwargs)


@PATCHES.replaces("cv2:imread?")
def _read_image(session: ScriptSession, original: Function, *args: Any, **kwargs: Any) -> Any:
    """It gives None for a file that is not there. If the whole folder is absent, so is the data."""
    image = _read(session, original, *args, **kwargs)
    if image is None and args:
        Path(args[0]).parent.stat()
    return image


@PATCHES.replaces("cv2:imwrite?")
def _write(session: ScriptSession, original: Function, *args: Any, **kwargs: Any) -> Any:
    return original(*map(sandbox.writable, args[:1]), *args[1:], **kwargs)


@PATCHES.replaces("tokenizers:Tokenizer.save")
def _save(
    session: ScriptSession, original: Function, tokenizer: Any, path: Any, *args: Any, **kwargs: Any
) -> Any:
    return original(tokenizer, sandbox.writable(path), *args, **kwargs)


@PATCHES.replaces("tokenizers.models:Model.save")
def _save_vocabulary(
    session: ScriptSession, original: Function, model: Any, folder: Any, *args: Any, **kwargs: Any
) -> list[str]:
    """It chooses its own files' names, so they are written elsewhere and then moved."""
    with TemporaryDirectory() as elsewhere:
        files = map(Path, original(model, elsewhere, *args, **kwargs))
        return [str(file.replace(Path(folder, file.name))) for file in files]


@PATCHES.replaces("transformers.utils.hub:cached_files?")
def _find_files(session: ScriptSession, original: Function, *args: Any, **kwargs: Any) -> Any:
    """Tokenizers are built from these paths in native code, by many different functions."""
    files = original(*args, **kwargs)
    return files and list(map(_under_its_own_name, files))


def _under_its_own_name(file: str) -> str:
    stored = Path(sandbox.readable(Path(file).parent), Path(file).name)
    return str(stored) if stored.exists() and stored.samefile(file) else file


@PATCHES.replaces("h5py:File.__init__")
def _open_hdf5(
    session: ScriptSession,
    original: Function,
    file: Any,
    name: Any,
    mode: str = "r",
    *args: Any,
    **kwargs: Any,
) -> None:
    stored = sandbox.readable(name) if mode == "r" else sandbox.writable(name, keep=mode != "w")
    original(file, stored, mode, *args, **kwargs)
