"""A small saved model, and a way to step in at each call that a save makes to the system."""

import os
from pathlib import Path

import numpy as np

from cfsm_sklearn._saving import folder as folders
from tests.helpers import make_data, make_model

X, Y = make_data("regression", 300)
TRACE = np.float64(X[0, 0]).tobytes()


def fitted():
    return make_model("regression").fit(X[:250], Y[:250], sample_ids=range(250))


def changed(model):
    return model.partial_unfit(sample_ids=[0]).partial_fit(
        X[250:], Y[250:], sample_ids=range(250, 300)
    )


def watch(patch, before):
    """Call ``before(operation, name)`` ahead of each call that a save makes to the system."""
    real_open, names = open, {}

    class File:
        def __init__(self, path, mode):
            before("open", Path(path).name)
            self.file, self.name = real_open(path, mode, buffering=0), Path(path).name
            names[self.file.fileno()] = self.name
            self.fileno, self.flush = self.file.fileno, self.file.flush

        def __enter__(self):
            return self

        def __exit__(self, *_):
            del names[self.file.fileno()]
            self.file.close()

        def write(self, content):
            content = bytes(content)
            self.file.write(content[: len(content) // 2])
            before("write", self.name)
            self.file.write(content[len(content) // 2 :])

    def watched(operation, real, name_of):
        def call(*arguments):
            before(operation, name_of(*arguments))
            return real(*arguments)

        return call

    patch.setattr(folders, "open", File, raising=False)
    patch.setattr(os, "fsync", watched("fsync", os.fsync, lambda fd: names.get(fd, "directory")))
    for operation in ("link", "rename", "remove", "scandir"):
        real = getattr(os, operation)
        patch.setattr(os, operation, watched(operation, real, lambda *paths: Path(paths[-1]).name))
    real_read = Path.read_bytes
    patch.setattr(Path, "read_bytes", watched("read", real_read, lambda path: path.name))
