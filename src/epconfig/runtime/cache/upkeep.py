"""Listing a cache and pruning it. Neither needs onnxruntime."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from epconfig.runtime.cache.digests import NAME
from epconfig.runtime.cache.store import DamagedError, Entry, Manifest, Store, clear, our_files

State = Literal["ready", "outdated", "empty", "damaged", "unfinished"]

DAY = 86400


@dataclass(frozen=True)
class Listing:
    name: str
    path: str
    kind: str | None
    state: State
    """`outdated` if its model's files have changed, and `empty` if it only notes that there is nothing to keep."""
    model: str | None
    onnxruntime: str | None
    bytes: int
    last_used: float


def listings(store: Store) -> list[Listing]:
    """The most recently used first."""
    found = []
    for entry in store.entries():
        with suppress(FileNotFoundError, ValueError):  # It has just gone, or is only a lock.
            found.append(_listing(entry))
    return sorted(found, key=lambda listing: -listing.last_used)


def to_prune(store: Store, older_than_days: float, most_bytes: int | None) -> Iterator[Listing]:
    room = float("inf") if most_bytes is None else most_bytes
    for listing in listings(store):
        is_wanted = listing.state == "ready" and time.time() - listing.last_used < older_than_days * DAY
        if not is_wanted or (room := room - listing.bytes) < 0:
            yield listing


def remove(store: Store, name: str) -> bool:
    """False if a process is building that entry. Sessions that have loaded it keep working."""
    entry = Entry(store, name)
    with suppress(TimeoutError), entry.locked(0):
        clear(entry.folder)
        entry.remove_parts()
        with suppress(OSError):  # Windows keeps an open file.
            entry.lock_file.unlink()
        return True
    return False


def tidy(store: Store, older_than_days: float) -> None:
    """Remove the locks of entries that never came to be, and old notes of digests."""
    for entry in store.entries():
        if not entry.folder.exists() and not entry.parts():
            remove(store, entry.name)
    notes = store.digests.folder
    for note in notes.iterdir() if notes.is_dir() and not notes.is_symlink() else ():
        with suppress(FileNotFoundError):
            is_old = time.time() - note.lstat().st_mtime >= older_than_days * DAY
            if re.fullmatch(NAME, note.name) and note.is_file() and is_old:
                note.unlink()
    for folder in (notes, store.root):
        with suppress(OSError):
            folder.rmdir()


def _listing(entry: Entry) -> Listing:
    files, parts = our_files(entry.folder), entry.parts()
    folders = [entry.folder, *parts] if files else parts
    files += [file for part in parts for file in part.rglob("*") if file.is_file()]
    manifest = None
    try:
        manifest = entry.read()
        state = _state(entry.verified(), entry.store)
    except DamagedError:
        state = "damaged"
    return Listing(
        entry.name,
        str(entry.folder),
        manifest.kind if manifest else None,
        state,
        manifest.model if manifest else None,
        manifest.onnxruntime if manifest else None,
        sum(file.stat().st_size for file in files),
        max(folder.stat().st_mtime for folder in folders),
    )


def _state(manifest: Manifest | None, store: Store) -> State:
    if manifest is None:
        return "unfinished"
    if manifest.refusal:
        return "empty"
    # A file that is absent may be on another machine that shares the cache.
    present = {path: digest for path, digest in manifest.sources.items() if os.access(path, os.R_OK)}
    is_outdated = any(os.path.isfile(path) and store.digests.of_file(path) != kept for path, kept in present.items())
    return "outdated" if is_outdated else "ready"
