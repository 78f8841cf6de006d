"""The tuner's choices on disk: a file for each step, which any process may replace whole."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import tempfile
from pathlib import Path

import torch


def _folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fasteinsum")
    return Path(os.environ.get("FASTEINSUM_CACHE_DIR") or usual)


@functools.cache
def versions() -> str:
    import triton

    ours = b"".join(Path(__file__).with_name(name).read_bytes() for name in ("kernels.py", "launches.py"))
    return f"torch {torch.__version__}, triton {triton.__version__}, {hashlib.sha256(ours).hexdigest()}"


def _file(key: str) -> Path:
    return _folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


def load(key: str) -> str | None:
    """None if there is no entry, or a damaged one."""
    try:
        entry = json.loads(_file(key).read_bytes())
        return str(entry["choice"]) if entry["key"] == key else None
    except (OSError, ValueError, LookupError, TypeError):
        return None


def save(key: str, choice: str) -> None:
    """A folder that cannot be written only means tuning again next time."""
    with contextlib.suppress(OSError):
        _folder().mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=_folder(), suffix=".part", delete=False) as file:
            json.dump({"key": key, "choice": choice}, file)
        os.replace(file.name, _file(key))
