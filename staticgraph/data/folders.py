"""Finding the splits, the classes and the pictures in a folder as people keep it."""

from __future__ import annotations

import os
import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path

from staticgraph.data.formats import WHAT_IS_READ, refuse_table
from staticgraph.data.picture_files import is_picture
from staticgraph.errors import FormatError
from staticgraph.files.arrays import reading

SPLIT_WORDS = {"train": "train|training", "val": "val|valid|validation|dev", "test": "test|testing|eval|evaluation"}
SPLIT_ENDINGS = "s|sets?|data|dataset|images?|imgs?|pics|files|dir|folder|split"
# What systems and archivers leave among a user's files, beside the names that start with a dot.
LITTER = {
    *("__macosx", "__pycache__", "@eadir", "#recycle", "$recycle.bin", "system volume information", "lost+found"),
    *("thumbs.db", "desktop.ini", "icon\r"),
}

Classes = dict[str, list[str]]  # The files of each.


@dataclass
class Folder:
    """What lies in one folder."""

    path: str
    pictures: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    folders: list[Folder] = field(default_factory=list)

    @property
    def name(self) -> str:
        return _plain(os.path.basename(self.path)).strip() or " "

    def tree(self) -> list[Folder]:
        return [self, *(inner for folder in self.folders for inner in folder.tree())]

    def all_pictures(self) -> list[str]:
        return [path for folder in self.tree() for path in folder.pictures]

    def all_others(self) -> list[str]:
        return [path for folder in self.tree() for path in folder.others]


@dataclass
class Layout:
    splits: dict[str, Classes]
    class_names: list[str]
    passed_over: list[str]  # Files that are not pictures.
    remarks: list[str]  # Worth a warning, once nothing is refused.


def _plain(name: str) -> str:
    """Valid Unicode, with an accent in one spelling: macOS stores it apart from its letter."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def scan(path: str, above: tuple[str, ...] = ()) -> Folder:
    """Everything below ``path``, in the same order on every system. Links are followed, but not in circles."""
    folder, above = Folder(path), (*above, os.path.realpath(path))
    with reading(path), os.scandir(path) as found:
        for entry in sorted(found, key=lambda entry: (_plain(entry.name), entry.name)):
            if entry.name.startswith(".") or entry.name.lower() in LITTER:
                continue
            if entry.is_dir():
                if not any(Path(outer).is_relative_to(os.path.realpath(entry.path)) for outer in above):
                    folder.folders.append(scan(entry.path, above))
            elif entry.is_file() or not os.path.exists(entry.path):  # A broken link is named later; a pipe would hang.
                (folder.pictures if is_picture(entry.path) else folder.others).append(entry.path)
    return folder


def _split_of(folder: Folder) -> str | None:
    """Also for names such as ``seg_train`` and ``training_set``."""
    for split, words in SPLIT_WORDS.items():
        if re.fullmatch(rf"(.*[-_ .])?({words})([-_ ]?(set|data|dataset|images))?", folder.name.lower()):
            return split
    return None


def _mention(folder: Folder) -> tuple[str | None, str]:
    """The set that a name such as ``val2017`` or ``TrainImgs`` mentions, and the rest of the name."""
    name = re.sub("(?<=[a-z])(?=[A-Z])", " ", folder.name).lower()
    for split, words in SPLIT_WORDS.items():
        if found := re.search(rf"(?<![a-z])({words})(?=({SPLIT_ENDINGS})?(?![a-z]))", name):
            return split, name[: found.start()] + name[found.end() :]
    return None, name


def _inner_names(folder: Folder) -> set[str]:
    """Without years and other numbers, by which people sort the pictures of a class."""
    return {inner.name.casefold() for inner in folder.folders if not inner.name[0].isdecimal()}


def _is_set(folder: Folder, siblings: list[Folder]) -> bool:
    """Whether another folder shows it to be one. Alone, ``train_station`` and ``test_tube`` are classes."""
    split, rest = _mention(folder)
    if split is None:
        return False
    for other in siblings:
        other_split, other_rest = _mention(other)
        have_classes = (folder.folders and other.folders) or _inner_names(folder) or _inner_names(other)
        if other_split not in (None, split) and (other_rest == rest or have_classes):
            return True
        if other is not folder and _inner_names(folder) & _inner_names(other):
            return True
    return False


def _subfolders(folder: Folder) -> list[Folder]:
    """Without the output of ``staticgraph train --data .``."""

    def is_output(inner: Folder) -> bool:
        has_state = any(path.endswith("state.safetensors") for path in inner.all_others())
        return (inner.name == "runs" or has_state) and not inner.all_pictures()

    return [inner for inner in folder.folders if not is_output(inner)]


def _unwrapped(folder: Folder) -> Folder:
    """Archives unpack into a folder of their own."""
    while len(inner := _subfolders(folder)) == 1 and inner[0].folders and not inner[0].pictures:
        folder = inner[0]
    return folder


def _split_folders(root: Folder) -> dict[str, Folder]:
    """None if the subfolders are classes, of which one may well be called ``train``."""
    holding = [folder for folder in root.folders if folder.all_pictures()]
    sets = [folder for folder in holding if _is_set(folder, holding)]
    splits = [_split_of(folder) or (_mention(folder)[0] if folder in sets else None) for folder in holding]
    named = {split: [f for f, own in zip(holding, splits, strict=True) if own == split] for split in SPLIT_WORDS}
    others = [folder for folder, split in zip(holding, splits, strict=True) if split is None]
    if not any(folder.folders for folder in named["train"]):
        if named["train"] and (sets or (not others and len(named["train"]) < len(holding))):
            raise FormatError(f"{named['train'][0].path}: has no subfolders, expected one for each class")
        if sets or (holding and not others and all(folder.folders for folder in holding)):
            raise FormatError(f"{root.path}: has {some([folder.name for folder in holding])}, but no train folder")
        return {}
    for split, folders in named.items():
        if len(folders) > 1:
            raise FormatError(f"{root.path}: the {split} folder is ambiguous ({', '.join(f.name for f in folders)})")
    if others and not named["val"] and not named["test"]:
        raise FormatError(
            f"{named['train'][0].path}: beside {others[0].name}, it is ambiguous whether this is the training set or a "
            "class; give this folder as the data, or rename the class"
        )
    found = {split: folders[0] for split, folders in named.items() if folders}
    for split, folder in found.items():
        while len(folder.folders) == 1 and _mention(folder.folders[0])[0] == split and folder.folders[0].folders:
            found[split] = folder = folder.folders[0]
    return found


def _classes(folder: Folder, may_be_empty: bool) -> Classes:
    classes: Classes = {}
    for inner in _subfolders(folder):
        if pictures := inner.all_pictures():
            classes.setdefault(inner.name, []).extend(pictures)
        elif not may_be_empty:
            only = f" (only files such as {os.path.basename(others[0])})" if (others := inner.all_others()) else ""
            raise FormatError(f"{inner.path}: this class is empty: it has no pictures{only}; add some or remove it")
    return classes


def _spelt_as(learnt: Classes, classes: Classes, folder: Folder) -> Classes:
    """``test/Cat`` is the class of ``train/cat``, unless case tells classes apart."""
    spellings: dict[str, list[str]] = {}
    for name in learnt:
        spellings.setdefault(name.casefold(), []).append(name)
    respelt: Classes = {}
    for name, files in classes.items():
        alike = spellings.get(name.casefold(), [])
        respelt[alike[0] if len(alike) == 1 and alike[0] not in classes else name] = files
    if learnt.keys().isdisjoint(respelt):
        raise FormatError(
            f"{folder.path}: has classes such as {[*classes][:3]}, but the training set has {[*learnt][:3]}; "
            "name the classes alike in both, or move this folder away"
        )
    return respelt


def some(names: list[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3:,} more" * (len(names) > 3)


def _refuse_without_classes(root: Folder, train: Folder) -> None:
    if not root.all_pictures():
        for path in root.all_others():
            refuse_table(path)
        raise FormatError(f"{root.path}: holds no pictures and no IDX files; expected {WHAT_IS_READ}")
    if not _subfolders(train):
        raise FormatError(f"{train.path}: has pictures but no subfolders, expected one subfolder for each class")


def find_layout(path: Path) -> Layout:
    everything = scan(str(path))
    root = _unwrapped(everything)
    folders = _split_folders(root) or {"train": root}
    train = folders.pop("train")
    _refuse_without_classes(everything, train)
    splits, remarks = {"train": _classes(train, may_be_empty=False)}, []
    if len(learnt := splits["train"]) < 2:
        raise FormatError(f"{train.path}: has the single class {some([*learnt])}, expected two classes or more")
    inner_names = [_inner_names(folder) for folder in _subfolders(train)]
    if train is root and len(shared := sorted(set.intersection(*inner_names))) > 1:
        remarks.append(
            f"{root.path}: the classes {some([*learnt])} all have the subfolders {some(shared)}; "
            "if those are the classes, name the outer folders train, val and test"
        )
    for split, folder in folders.items():
        if classes := _classes(folder, may_be_empty=True):
            splits[split] = _spelt_as(learnt, classes, folder)
            if unlearnt := [name for name in splits[split] if name not in learnt]:
                remarks.append(f"{folder.path}: the training set lacks {some(unlearnt)}, which cannot be learnt")
            if unscored := [name for name in learnt if name not in splits[split]]:
                remarks.append(f"{folder.path}: has no pictures of {some(unscored)}, so its score leaves that out")
    used = {file for classes in splits.values() for files in classes.values() for file in files}
    if loose := [file for file in everything.all_pictures() if file not in used]:
        remarks.append(f"passed over pictures that lie in no class's folder: {some(loose)}")
    names = sorted({name for classes in splits.values() for name in classes})
    if all(name.isdecimal() for name in names):
        names.sort(key=int)
    return Layout(splits, names, everything.all_others(), remarks)
