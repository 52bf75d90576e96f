"""What can befall a file."""

import shutil


def zeroed(path):
    content = path.read_bytes()
    path.write_bytes(content[: -len(content) // 4].ljust(len(content), b"\0"))


def torn(path):
    path.write_bytes(path.read_bytes()[:100])


def deleted(path):
    path.unlink()


def swapped(path):
    shutil.copy(next(other for other in sorted(path.parent.iterdir()) if other != path), path)
