"""How many CPUs this process may really use. onnxruntime counts the host's, whatever a container's quota."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from epconfig.config.editing import with_values
from epconfig.config.setup import Setup
from epconfig.options.threads import MOST_THREADS, automatic
from epconfig.runtime.ray_share import ray_share


def allowed_processors() -> Collection[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)


def threads_each(sharers: int | None = None, process: Path = Path("/proc/self")) -> int:
    """Rounded down: a thread beyond the quota gets the whole group throttled."""
    cpus = min([len(allowed_processors()), *_quotas(process)])
    if share := ray_share():
        cpus = min(cpus, share.cpus)
    return max(1, min(int(cpus / (sharers or 1)), MOST_THREADS))


def with_threads_counted(setup: Setup) -> Setup:
    names = automatic(setup.session)
    if not names:
        return setup
    return with_values(setup, dict.fromkeys((f"session.{name}" for name in names), threads_each(setup.cpus_shared_by)))


def _quotas(process: Path) -> Iterator[float]:
    for folder in _cgroup_folders(process):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # Version 2, and version 1.
            with suppress(OSError, ValueError):  # No limit is "max" in one, and -1 in the other.
                quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                if quota > 0:
                    yield quota / period


def _cgroup_folders(process: Path) -> Iterator[Path]:
    """The process's own groups and those above them, whose limits hold too."""
    try:
        groups, mounts = (os.fsdecode((process / name).read_bytes()) for name in ("cgroup", "mountinfo"))
    except OSError:
        return
    for controllers, group in re.findall(r"(?m)^\d+:(|(?:[^:\n]*,)?cpu(?:,[^:\n]*)?):(.*)$", groups):
        kind = r"cgroup \S+ (?:\S*,)?cpu(?:,\S*)?" if controllers else r"cgroup2 .*"
        for escaped in re.findall(rf"(?m)^\S+ \S+ \S+ (\S+) (\S+) .*- {kind}$", mounts):
            root, mount = (re.sub(r"\\(\d{3})", lambda code: chr(int(code[1], 8)), path) for path in escaped)
            path = PurePosixPath(group)
            inside = path.relative_to(root) if path.is_relative_to(root) else PurePosixPath()
            yield from (Path(mount, part) for part in (inside, *inside.parents))
