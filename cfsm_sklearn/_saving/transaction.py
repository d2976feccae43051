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
    is_ours,
    latest_number,
    manifest_name,
    new_name,
    number_of,
)

#: A writer that stalls just after its commit still finds it among this many later saves.
N_EARLIER = 8


class Transaction:
    """``expected`` names the saves that this one may replace. With None, it may replace any."""

    def __init__(self, folder: Folder, expected: Collection[str | None] | None) -> None:
        folder.create()
        self.folder, self._written = folder, list[str]()
        sizes = folder.sizes()
        self.number = latest_number(sizes) + 1
        try:
            #: The save that is here, unless there is none or it cannot be read.
            self.base = Manifest.read(folder, self.number - 1) if self.number > 1 else None
        except FileNotFoundError:
            raise self._conflict() from None
        self.parent = self.base.model.name if self.base else format1.name_of_save(folder, sizes)
        if expected is not None and not self._replaces_one_of(expected, sizes):
            raise self._conflict()
        self.earlier = [self.base.model.name, *self.base.earlier][:N_EARLIER] if self.base else []
        #: The files that need not be written again, by the digest of their contents.
        self.reusable = {
            one.digest: one
            for one in (self.base.reusable() if self.base else [])
            if sizes.get(one.file.name) == one.file.size
        }

    def new_name(self, kind: Literal["pickle", "arrow", "array", "partial"]) -> str:
        self._written.append(name := new_name(self.number, kind))
        return name

    def store(
        self, kind: Literal["arrow", "array"], digest: str, content: Callable[[], Any]
    ) -> Stored:
        """A file with these contents, which is written only if the folder has none."""
        known = self.reusable.get(digest)
        return known or Stored(self.folder.write(self.new_name(kind), content()), digest)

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

        # After an error the manifest may be there all the same, or even still be on its way.
        written, self._written = self._written, []
        try:
            folder.publish(name, content, scratch)
        except (FileExistsError, FileNotFoundError):
            # Another writer took the name, and perhaps erased the scratch file. Or a request
            # was repeated, and the name was taken by this very save. The folder will tell.
            if latest_number(folder.sizes()) < self.number:
                raise
        # The name may also have been free only because its save has been superseded already.
        number, latest = self._latest()
        if not latest or manifest.model.name not in (latest.model.name, *latest.earlier):
            self._written = [*written, name] if number > self.number else written
            raise self._conflict()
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
            _, latest = self._latest()
            needed = {file.name for file in latest.files()} if latest else ()
            self.folder.remove(name for name in self._written if name not in needed)

    def _latest(self) -> tuple[int, Manifest | None]:
        number = latest_number(self.folder.sizes())
        while number:
            try:
                return number, Manifest.read(self.folder, number)
            except FileNotFoundError:
                tried, number = number, latest_number(self.folder.sizes())
                if number == tried:
                    raise
        return 0, None

    def _replaces_one_of(self, expected: Collection[str | None], sizes: dict[str, int]) -> bool:
        if self.parent is not None:
            return self.parent in expected
        if self.number == 1:  # the folder has been emptied, so there is nothing to lose
            return True
        # The manifest is damaged, and its pickle says whose it was.
        return any(
            name in sizes and number_of(name) == self.number - 1 for name in expected if name
        )

    def _conflict(self) -> RuntimeError:
        return RuntimeError(
            f"Another writer has saved to {self.folder} since this model was loaded from it or "
            "saved to it, so this save was refused. Load the folder again and repeat the changes, "
            "or save to another folder."
        )
