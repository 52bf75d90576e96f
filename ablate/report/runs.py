"""The runs in a folder, each read again only when its files change."""

from pathlib import Path

from ablate.errors import InputError
from ablate.store.folder import RunFolder, Snapshot


class Runs:
    def __init__(self, folder: Path) -> None:
        self.root = RunFolder(folder)
        if not self.root.path.is_dir():
            raise InputError(f"{folder} is not a folder. Give a run, or a folder of runs.")
        self._read: dict[str, tuple[int, Snapshot]] = {}

    def folders(self) -> dict[str, RunFolder]:
        """By name, the most recently launched first."""
        if self.root.is_run():
            return {self.root.path.resolve().name: self.root}
        manifests = self.root.path.glob(f"*/{self.root.manifest_file.name}")
        newest_first = sorted(manifests, key=lambda path: path.stat().st_mtime_ns, reverse=True)
        return {path.parent.name: RunFolder(path.parent) for path in newest_first}

    def read(self, name: str, folder: RunFolder) -> tuple[int, Snapshot]:
        """A run, and a number that changes whenever its manifest, records or timings do."""
        files = [folder.manifest_file, *folder.path.glob("trials/[!.]*.json"), *folder.path.glob("latency/[!.]*.json")]
        try:
            version = hash(frozenset((stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, files)))
            if name not in self._read or self._read[name][0] != version:
                self._read[name] = version, folder.read()
        except OSError as error:
            raise InputError(f"cannot read {name}: {error}") from error
        return self._read[name]

    def snapshot(self, name: str) -> Snapshot:
        # A name comes from the browser, so it is looked up and never joined to a path.
        if folder := self.folders().get(name):
            return self.read(name, folder)[1]
        raise InputError(f"there is no run named {name} in {self.root.path}")
