"""What a folder is: class folders, split folders, label files with their images, or Parquet files."""

from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from ablate.data.groups import group_column
from ablate.data.images.decoding import is_image
from ablate.data.names import SPLIT_NAMES, split_in, tidy
from ablate.data.sources.folders.ambiguity import holds_images
from ablate.data.sources.folders.class_folders import ClassFolders
from ablate.data.sources.listing import entries, files_under, folders_in
from ablate.data.sources.parquet import open_parquet
from ablate.data.sources.source import Notify, Opener, Source, SourcePerSplit, silent
from ablate.data.sources.tables.columns import NoLabelColumn
from ablate.data.sources.tables.csv_reader import csv_files_in, read_csv
from ablate.data.sources.tables.label_file import LabelFile
from ablate.data.sources.tables.text_table import TextTable
from ablate.errors import InputError
from ablate.formatting import listed
from ablate.study.data import DataSpec

ANY_CLASS = "(any class)"


def open_folder(root: Path, spec: DataSpec, notify: Notify) -> Source:
    with_images = list(islice((each for each in folders_in(root, spec.exclude) if _has_images(each, spec)), 2))
    # A cloned repository keeps the pictures of its README in a folder.
    if not with_images or not (with_images[1:] or split_in(with_images[0].name) or csv_files_in(root, spec.exclude)):
        files = [Path(file) for file in files_under(root, spec.exclude) if file.lower().endswith(".parquet")]
        if files:
            return open_parquet(root, files, spec, notify)
    return SourcePerSplit(_FolderLayout(root, spec, notify).openers())


def _has_images(folder: Path, spec: DataSpec, depth: int = 8) -> bool:
    found = entries(folder, spec.exclude)
    below = (Path(entry) for entry in found if depth and entry.is_dir())
    return any(is_image(entry.name) for entry in found) or any(_has_images(each, spec, depth - 1) for each in below)


def _without_txt(files: list[Path]) -> list[Path]:
    return [file for file in files if file.suffix.lower() != ".txt"]


class _FolderLayout:
    """The split folders, other folders and label files at the top of a folder, and the source that they make."""

    def __init__(self, root: Path, spec: DataSpec, notify: Notify) -> None:
        self.root, self.spec, self.notify = root, spec, notify
        self.splits: dict[str, Path] = {}
        self.others: list[str] = []
        for folder in folders_in(root, spec.exclude):
            if (split := SPLIT_NAMES.get(tidy(folder.name).lower())) is None:
                self.others.append(folder.name)
            elif self.splits.setdefault(split, folder) != folder:
                raise InputError(f"{root} has both {self.splits[split].name}/ and {folder.name}/; keep one of them")
        self.label_files = csv_files_in(root, spec.exclude)

    def openers(self) -> dict[str, Opener]:
        classes = self._folder_names(self.splits["train"]) if "train" in self.splits else []
        if len(classes) > 1 or (classes and not self._training_label_files()):
            if self.others:
                self.notify(f"Not using {listed(self.others)} in {self.root}: only train/, val/ and test/ are read.")
            return {split: partial(self._split_folder, split, classes) for split in self.splits}
        # Beside other folders, "train" is a class: the vehicle.
        flat = set(self.splits) <= {"train"} and len(self.splits) + len(self.others) > 1
        containers = all(holds_images(name) or split_in(name) for name in self.others)
        if (not flat or (containers and self.spec.checks_layout)) and (openers := self._label_file_openers()):
            return openers
        if set(self.splits) <= {"train"} and self.others:
            return {"train": self._root_as_classes}
        if self.splits and "train" not in self.splits:
            found = listed([f"{path.name}/" for path in self.splits.values()])
            raise InputError(f"{self.root} has {found} but no train/")
        raise InputError(
            f"{self.root} needs a folder of images for each class, as in cat/1.jpg or train/cat/1.jpg; "
            "for images in one folder, give a CSV of paths and labels as data.source"
        )

    def _folder_names(self, folder: Path) -> list[str]:
        return [tidy(each.name) for each in folders_in(folder, self.spec.exclude)]

    def _label_files_of(self, split: str) -> list[Path]:
        inside = csv_files_in(self.splits[split], self.spec.exclude) if split in self.splits else []
        # Beside each image of a detection data set lies a text file of its own.
        if len(inside) >= 5:
            inside = _without_txt(inside)
        return inside or [file for file in self.label_files if split_in(file.stem) == split]

    def _training_label_files(self) -> list[Path]:
        return self._label_files_of("train") or [file for file in self.label_files if not split_in(file.stem)]

    def _label_file_openers(self) -> dict[str, Opener]:
        if not (training := self._training_label_files()):
            return {}
        found = {"train": training, "val": self._label_files_of("val"), "test": self._label_files_of("test")}
        return {split: partial(self._label_file, split, files, []) for split, files in found.items() if files}

    def _label_file(self, split: str, files: list[Path], classes: list[str]) -> Source | None:
        files = _without_txt(files) or files
        if len(files) > 1:
            raise InputError(
                f"{self.root} has several files that could label the {split} split: "
                f"{listed(file.name for file in files)}. Give one as data.source, or leave the others out "
                f"with `exclude: [{', '.join(file.name for file in files[1:5])}]` under `data`"
            )
        try:
            return LabelFile(read_csv(files[0], self.spec.columns), self.spec, self.notify, split, classes)
        except NoLabelColumn:
            if split != "test":
                raise
            self.notify(f"Not using {files[0]}: it has no labels.")
            return None

    def _split_folder(self, split: str, classes: list[str]) -> Source | None:
        folder = self.splits[split]
        if split == "train":
            return self._class_folders(folder)
        names = self._folder_names(folder)
        if not set(names) & set(classes) and any(map(is_image, files_under(folder, self.spec.exclude))):
            if files := self._label_files_of(split):
                return self._label_file(split, files, classes)
            if split == "test" and len(names) == 1 and (holds_images(names[0]) or split_in(names[0])):
                self.notify(f"Not using {folder}: its images have no labels.")
                return None
        return ClassFolders(folder, split, self.spec, self.notify)

    def _root_as_classes(self) -> Source:
        # Otherwise seg_train/ and seg_test/, each with class folders of its own, would pass for two classes.
        if nested := [name for name in self.others if split_in(name.lower()) and self._folder_names(self.root / name)]:
            raise InputError(f"{listed(nested)} in {self.root} look like splits; name them train, val and test")
        if not self.splits and len(self.others) == 1 and self._folder_names(only := self.root / self.others[0]):
            raise InputError(f"{self.root} holds only the folder {only.name}; is data.source {only}?")
        return self._class_folders(self.root)

    def _class_folders(self, folder: Path) -> Source:
        source = ClassFolders(folder, "train", self.spec, self.notify)
        if not self.spec.checks_layout:
            return source
        for path in _without_txt(self._training_label_files()):
            if conflict := self._conflict_with_folders(path, source):
                raise InputError(
                    f"{path} {conflict}. To use it, give it as data.source, with a column of labels; to use the class "
                    f"folders alone, add `exclude: {path.name}` under `data`"
                )
        return source

    def _even_without_labels(self, table: TextTable) -> LabelFile:
        """A table that leaves the labels to the folders may still give groups or a split."""
        spec = self.spec.model_copy(update={"labels": "classes"})  # they are only compared with the folders
        try:
            return LabelFile(table, spec, silent)
        except NoLabelColumn:
            rows = [[ANY_CLASS, *cells] for cells in table.rows]
            return LabelFile(replace(table, header=["label", *table.header], rows=rows), spec, silent)

    def _conflict_with_folders(self, path: Path, folders: ClassFolders) -> str | None:
        """What would be misread if this label file were passed over for the class folders beside it."""
        try:
            label_file = self._even_without_labels(read_csv(path, self.spec.columns))
            part = label_file.read("train")
        except InputError:
            self.notify(f"Not using {path}: the folders give the classes.")
            return None
        assert part
        classes = folders.classes_by_file()
        rows = zip(part.images.tolist(), part.labels.tolist(), strict=True)
        pairs = {(classes[file], label) for file, label in rows if file in classes}
        one_to_one = len(pairs) == len({name for name, _ in pairs}) == len({label for _, label in pairs})
        if part.classes != [ANY_CLASS] and not one_to_one:
            return "labels the images differently from the folders that they are in"
        if pairs and (label_file.rows["val"] or label_file.rows["test"]) and "train" not in self.splits:
            return "holds images out, which the folders do not"
        if pairs and label_file.columns.groups and (group := group_column(part, self.spec.group, silent)):
            return f"groups the images by {group}, which the folders do not"
        return None
