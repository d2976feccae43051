"""One save, all or nothing.

1. New files are written and flushed under new names. No manifest lists them, so they do no harm.
2. The manifest with the next number is published, which fails if another writer has taken that
   number. This is the commit.
3. Files that were in the folder before the commit, and that the manifest does not list, are
   removed. A writer that builds on this save starts after the commit, so none of them is its.

No lock is held on the folder, so a writer that is killed leaves nothing for the next to wait for.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, Literal

from cfsm_sklearn._saving import format1
from cfsm_sklearn._saving.folder import Folder
from cfsm_sklearn._saving.manifest import (
    Manifest,
    Stored,
    find_orphans,
    is_ours,
    latest_number,
    manifest_name,
    new_name,
    number_of,
)

#: A writer that stalls just after its commit still finds it among this many later saves.
N_EARLIER = 8


class Transaction:
    """It may replace only a save that is one of ``ancestors``. With None, it may replace any."""

    def __init__(self, folder: Folder, ancestors: Collection[str] | None) -> None:
        folder.create()
        self.folder, self._written = folder, list[str]()
        number, base, sizes = self._read_latest()
        #: The save that is here, unless there is none or it cannot be read.
        self.base, self.number = base, number + 1
        self.may_have_rows = bool(base.rows if base else self._name_present_saves(sizes))
        self._is_first = not number and not find_orphans(sizes)
        if ancestors is not None:
            self._check_descent(ancestors, sizes)
        self.earlier = [base.model.name, *base.earlier][:N_EARLIER] if base else []
        #: The files that need not be written again if they are intact, by their contents' digest.
        self.reusable = {
            one.digest: one
            for one in (base.reusable() if base else [])
            if sizes.get(one.file.name) == one.file.size
        }

    def begin(self) -> None:
        """Mark a first save, so that its files are not taken for a model without its manifest."""
        if self._is_first:
            self.folder.write(self.new_name("partial"), b"")
            self.folder.flush()

    def new_name(self, kind: Literal["pickle", "arrow", "array", "partial"]) -> str:
        self._written.append(name := new_name(self.number, kind))
        return name

    def store(
        self, kind: Literal["arrow", "array"], digest: str, content: Callable[[], Any]
    ) -> Stored:
        """A file with these contents, which is written only if the folder has none."""
        if (known := self.reusable.get(digest)) and self.folder.is_intact(known.file):
            return known
        return Stored(self.folder.write(self.new_name(kind), content()), digest)

    def commit(self, manifest: Manifest) -> set[str]:
        """Returns the files that are now superseded."""
        folder, name, scratch = self.folder, manifest_name(self.number), self.new_name("partial")
        folder.flush()
        sizes = folder.sizes()
        if latest_number(sizes) != self.number - 1:
            raise self._conflict()
        for file in manifest.files():
            if sizes.get(file.name) != file.size:
                raise folder.missing(file.name)
        superseded = {*filter(is_ours, sizes), *format1.files_among(folder, sizes), scratch}
        folder.prepare(content := manifest.to_bytes(), scratch)

        written, self._written, failure = self._written, [], None
        try:
            folder.publish(name, content, scratch)
        except BaseException as error:
            if folder.may_still_publish(error):
                error.add_note(
                    f"The save may yet take effect, so its files stay in {folder}. Save again."
                )
            else:
                self._written = written
            if not isinstance(error, Exception):
                raise
            # Another writer took the name, and perhaps erased the scratch file. Or the name was
            # taken by this very save, and only the answer was lost. The folder will tell.
            failure = error
        number, latest, _ = self._read_latest()
        if failure is not None and number < self.number:
            raise failure
        # The name may also have been free only because its save has been superseded already.
        if not latest or manifest.model.name not in (latest.model.name, *latest.earlier):
            self._written = [*written, name] if number > self.number else written
            raise self._conflict()
        self._written = []
        return superseded.difference(file.name for file in manifest.files())

    def erase(self, superseded: set[str]) -> None:
        try:
            self.folder.flush()  # first, lest a power cut undo the commit and not the removals
            self.folder.remove(sorted(superseded))
            self.folder.flush()
        except OSError as error:
            error.add_note(
                f"The model has been saved to {self.folder}, but files of the save before may "
                "be left, with removed rows in them. Save again to erase them."
            )
            raise

    def abandon(self) -> None:
        """Remove what this save wrote. Whatever cannot be removed now goes at the next save."""
        with suppress(Exception):  # the error that brought us here matters more
            _, latest, _ = self._read_latest()
            needed = {file.name for file in latest.files()} if latest else ()
            names = [name for name in self._written if name not in needed]
            self.folder.remove(name for name in names if not name.endswith(".partial"))
            self.folder.remove(name for name in names if name.endswith(".partial"))

    def _read_latest(self) -> tuple[int, Manifest | None, dict[str, int]]:
        """The number and the manifest of the save that is here, and the sizes of all files."""
        sizes = self.folder.sizes()
        while number := latest_number(sizes):
            try:
                return number, Manifest.read(self.folder, number), sizes
            except OSError:  # a later save may have just erased it
                if latest_number(sizes := self.folder.sizes()) == number:
                    raise
        return 0, None, sizes

    def _check_descent(self, ancestors: Collection[str], sizes: dict[str, int]) -> None:
        if all(name in ancestors for name in self._name_present_saves(sizes)):
            return
        if ancestors:
            raise self._conflict()
        raise RuntimeError(
            f"{self.folder} has a saved model that this one does not come from, so this save was "
            "refused: it would erase that model and its rows. Go on from load() of that folder, "
            "or save to another one. To replace it all the same, pass overwrite=True."
        )

    def _name_present_saves(self, sizes: dict[str, int]) -> list[str | None]:
        """None stands for a save that is too damaged to tell."""
        if self.base:
            return [self.base.model.name]
        if self.number == 1 and (old := format1.files_among(self.folder, sizes)):
            return [format1.name_of_save(self.folder, old)]
        number = self.number - 1 or max(map(number_of, find_orphans(sizes)), default=0)
        if not number:
            return []
        # The manifest is damaged or missing, and the pickle beside it says whose it was.
        pickles = [name for name in sizes if name.endswith(".pickle") and number_of(name) == number]
        return [*pickles] or [None]

    def _conflict(self) -> RuntimeError:
        return RuntimeError(
            f"Another writer has saved to {self.folder}, and this model does not descend from that "
            "save, so this one was refused. Load the folder again and repeat the changes, or save "
            "to another folder. To discard the other's work, pass overwrite=True."
        )
