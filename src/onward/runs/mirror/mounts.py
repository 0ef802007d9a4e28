"""Tells a folder on a drive that isn't mounted from a new folder, as far as that can be done."""

import os
from pathlib import Path

FSTAB = Path("/etc/fstab")

_USUAL_MOUNT_FOLDERS = ("/mnt", "/media", "/Volumes", "/content/drive")


def unmounted_drive(folder: Path) -> Path | None:
    """Returns the place around `folder` where the system's table has a drive, if none is mounted there."""
    lines = FSTAB.read_text(errors="replace").splitlines() if FSTAB.is_file() else []
    for line in lines:
        fields = line.split()
        if len(fields) < 2 or fields[0].startswith("#"):
            continue
        place = Path(fields[1].replace(r"\040", " "))
        if folder.is_relative_to(place) and not os.path.ismount(place):
            return place
    return None


def looks_unmounted(folder: Path) -> bool:
    """Tells whether a new mirror's parent is missing or empty, or is on the root disk where drives belong."""
    if not folder.parent.is_dir():
        return True
    is_meant_for_drives = any(folder.is_relative_to(place) for place in _USUAL_MOUNT_FOLDERS)
    if is_meant_for_drives and not any(map(os.path.ismount, [folder, *folder.parents[:-1]])):
        return True
    is_empty = not any(folder.parent.iterdir())
    return is_empty and not os.path.ismount(folder.parent)
