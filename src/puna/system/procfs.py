"""Readers for Linux's /proc and cgroup files. A missing or unreadable file reads as empty."""

import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")  # the directory that contains proc/ and sys/


def read_lines(path: Path) -> list[str]:
    if sys.platform == "win32":
        return []  # there, /proc is an ordinary directory of the current drive
    try:
        # Mount points and process names are arbitrary bytes.
        return path.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return []


def read_words(path: Path) -> list[str]:
    return " ".join(read_lines(path)).split()


def read_counters(path: Path) -> dict[str, int]:
    """Parse a file with a name and an integer on each line, such as /proc/meminfo."""
    rows = map(str.split, read_lines(path))
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


def read_min_integer(*paths: Path) -> int | None:
    """Return the smallest integer in `paths`, or None if there is none. The word `max` is ignored."""
    return min((int(word) for path in paths for word in read_words(path) if word.isdecimal()), default=None)


def list_cgroups(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's v1 and v2 cgroups, and of their ancestors, whose limits also apply."""
    cgroup_paths = {}  # by controller; the name is empty for cgroup v2
    for line in read_lines(ROOT / "proc/self/cgroup"):
        _, controllers, cgroup_path = line.split(":", 2)
        cgroup_paths.update(dict.fromkeys(controllers.split(","), Path(cgroup_path)))
    for line in read_lines(ROOT / "proc/self/mountinfo"):
        mount, _, source = (part.split() for part in line.partition(" - "))
        if source[:1] == ["cgroup2"] and "" in cgroup_paths:
            cgroup = cgroup_paths[""]
        elif source[:1] == ["cgroup"] and controller in source[-1].split(",") and controller in cgroup_paths:
            cgroup = cgroup_paths[controller]
        else:
            continue
        mount_root, mount_point = mount[3:5]
        # A container mounts its own cgroup as the root, but /proc/self/cgroup may give the host's path.
        relative_path = cgroup.relative_to(mount_root) if cgroup.is_relative_to(mount_root) else Path()
        yield from (ROOT / mount_point.lstrip("/") / part for part in (relative_path, *relative_path.parents))
