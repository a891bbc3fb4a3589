"""Caches the machine code of large modules on disk, for later processes."""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from pathlib import Path

MAX_FILES = 1000
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class ObjectFile:
    """The cache file of one module. ``description`` must hold everything that affects its code."""

    def __init__(self, description: str) -> None:
        import platformdirs

        folder = Path(os.environ.get("NPGRAD_CACHE_DIR") or platformdirs.user_cache_dir("npgrad"))
        self._key = hashlib.sha256(description.encode())
        self._path = folder / f"{self._key.hexdigest()[:40]}.code"

    def _checksum(self, contents: bytes) -> bytes:
        """Hash the key with the contents, so that an intact file with the wrong name is refused."""
        checksum = self._key.copy()
        checksum.update(contents)
        return checksum.digest()

    def load(self) -> bytes | None:
        try:
            stored = self._path.read_bytes()
        except OSError:
            return None
        checksum, contents = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        return contents if checksum == self._checksum(contents) else None

    def save(self, contents: bytes) -> None:
        """Write the file atomically, since other processes may be writing it too."""
        folder, draft = self._path.parent, self._path.with_suffix(f".{os.urandom(8).hex()}.tmp")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(self._checksum(contents) + contents)
            draft.replace(self._path)
            if len(files := list(folder.glob("*.code"))) > MAX_FILES:
                for old in sorted(files, key=os.path.getmtime)[: len(files) // 2]:
                    old.unlink()
        except OSError:  # The folder is read-only or full. The code works without the cache.
            with suppress(OSError):
                draft.unlink()
