"""Class folders that can mean two things, told from their names alone."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from ablate.data.names import SPLIT_NAMES, name_key, split_in, words
from ablate.errors import InputError
from ablate.formatting import listed

Classes = Mapping[str, list[str]]  # each class folder's images, as paths from that folder
MASK = "(?:mask|seg|segmentation|gt|ground[-_ ]?truth|annotation|label|trimap)s?"
MASK_FILE = re.compile(rf"^(.+?)([-_ .]{MASK})(?:[-_ ]?\d+)?\.\w+$|^((?:.*/)?)({MASK}[-_ ])(.+)\.\w+$", re.IGNORECASE)
IMAGES = re.compile(r"(?:jpeg|jpg|png|raw|all)?(?:images?|imgs?|photos?|pictures?)")
PARTS = {"images", "imgs", "fold", "shard"}  # in names that differ only by a number, as in images_001


def holds_images(name: str) -> bool:
    """Whether a folder is named for being a folder of images, not for what they show."""
    return bool(IMAGES.fullmatch(name_key(name)))


def refuse_ambiguous(folder: Path, classes: Classes) -> None:
    inner = {name: _by_folder(files) for name, files in classes.items()}
    cause = _not_classes(classes) or _nested(inner) or _mask_folders(inner) or _mask_files(classes)
    if cause:
        raise InputError(f"{folder}: {cause}. If the folders are as you mean them, add `layout: literal` instead.")


def _by_folder(files: list[str]) -> dict[str, list[str]]:
    """File names by the path of their folder; "" is the class folder itself."""
    if "/" not in "".join(files):
        return {"": files}
    folders = defaultdict(list)
    for file in files:
        folder, _, name = file.rpartition("/")
        folders[folder].append(name)
    return folders


def _stems(names: list[str]) -> set[str]:
    return {name.rpartition(".")[0] for name in names}


def _is_masks(name: str) -> bool:
    return name_key(name) == "groundtruth" or any(re.fullmatch(MASK, word) for word in words(name))


def _not_classes(classes: Classes) -> str | None:
    names = list(classes)
    splits = [name for name in names if split_in(name)]
    if len({split_in(name) for name in splits}) > 1 and len(splits) >= len(names) / 2:
        return f"{listed(splits)} look like splits, not classes; give a label file as data.source"
    if len(names) > 1 and len({tuple(words(name)) for name in names}) == 1 and PARTS & set(words(names[0])):
        return f"{listed(names)} look like parts of one set of images, not classes; give a label file as data.source"
    for mask in filter(_is_masks, names):
        stem, others = re.sub(f"{MASK}$", "", name_key(mask)), [name for name in names if name != mask]
        # Beside face/, face_mask/ is a class, unless its files are named for those of face/.
        paired = [name for name in others if stem == name_key(name) and _stems(classes[name]) & _stems(classes[mask])]
        if twin := next(iter(paired or filter(holds_images, others)), None):
            return (
                f"{mask}/ looks like the masks of {twin}/, not a class; "
                f"add `exclude: {mask}` under `data`, or give a label file as data.source"
            )
    return None


def _nested(inner: Mapping[str, Mapping[str, list[str]]]) -> str | None:
    for name, folders in inner.items():
        parts = {part for folder in folders for part in folder.split("/")} - {""}
        if len(again := sorted((parts - {name}) & inner.keys())) > 1:
            return (
                f"{name}/ holds the classes {listed(again)} again, so it looks like a nested copy, not a class; "
                f"remove it, or add `exclude: {name}` under `data`"
            )
        for part in parts & inner.keys():
            beside = folders.get("", [])
            if set(folders.get(part, ())) & set(beside if part == name else inner[part].get("", [])):
                return f"{name}/{part}/ looks like a nested copy of {part}/; remove it"
        if len({SPLIT_NAMES.get(part.lower()) for part in parts} - {None}) > 1:
            return (
                f"{name}/ holds splits of its own, which would all be trained on; arrange the images as "
                f"train/{name}/ and test/{name}/, or give a label file with a split column as data.source"
            )
    return None


def _mask_folders(inner: Mapping[str, Mapping[str, list[str]]]) -> str | None:
    # Under any names, the same two or three folders in every class with the same files are views of the same images.
    alike = len({tuple(folders) for folders in inner.values()}) == 1
    for name, folders in inner.items():
        if len(folders) < 2:
            continue
        masks = [folder for folder in folders if any(map(_is_masks, folder.split("/")))]
        others = sorted(set(folders) - set(masks), key=lambda folder: (not holds_images(folder), folder))
        if masks and others:
            part = next(filter(_is_masks, masks[0].split("/")))
            choice = f"images: {others[0]}" if len(others) == 1 and others[0] else f"exclude: {part}"
            return (
                f"{name}/{masks[0]}/ looks like masks beside the images in {Path(name, others[0])}/, and both would "
                f"be trained on; choose with `{choice}` under `data`"
            )
        first, *rest = map(_stems, folders.values())
        numbered = len({tuple(words(folder)) for folder in folders}) == 1  # video_1, video_2
        if alike and not masks and not numbered and len(folders) <= 3 and all(first == stems for stems in rest):
            choice = f"images: {others[0]}" if others[0] else f"exclude: {others[1].partition('/')[0]}"
            return (
                f"{' and '.join(f'{Path(name, folder)}/' for folder in others)} hold files of the same names, as "
                f"images and their masks do; choose with `{choice}` under `data`"
            )
    return None


def _mask_files(classes: Classes) -> str | None:
    for name, files in classes.items():
        text = "/".join(files).lower()
        if not any(start in text for start in ("mask", "seg", "gt", "ground", "annotation", "label", "trimap")):
            continue
        stems = _stems(files)
        for match in filter(None, map(MASK_FILE.match, files)):
            if (image := match[1] or match[3] + match[5]) in stems:
                pattern = f"*{match[2]}*" if match[1] else f"{match[4]}*"
                return (
                    f"{name}/{match[0]} looks like the mask of {name}/{image}, and both would be trained on; "
                    f'add `exclude: "{pattern}"` under `data`'
                )
    return None
