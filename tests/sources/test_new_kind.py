"""A new kind of source needs nothing but the classes of protocol.py."""

import random

import pytest

from fanfold import Range, UsageError
from fanfold_shared.sources import Walk
from fanfold_shared.sources.positions import Frame
from fanfold_shared.sources.protocol import Level, Slice, Source
from tests.sources.world import World


class Files(Source):
    """The files of a folder, by name."""

    def __init__(self, folder):
        self.folder = folder

    def identity(self, db):
        return "Files"

    def open(self, site, frame):
        last = max((file.name for file in self.folder.iterdir()), default="")
        return FilesLevel(self.folder, frame or Frame("Files", ("name",), end=last))


class FilesLevel(Level):
    def __init__(self, folder, frame):
        self.folder, self.frame = folder, frame

    def fetch(self, after, upto, size, txn):
        files = [
            file
            for file in sorted(self.folder.iterdir())
            if after < (file.name,) and (file.name,) <= (upto or (self.frame.end,))
        ]
        return FilesSlice(self.frame, files[:size], ended=len(files) <= size)

    def fetch_one(self, key):
        return FilesSlice(self.frame, list(self.folder.glob(key[0])), ended=True)


class FilesSlice(Slice):
    def key(self, index):
        return (self.items[index].name,)


@pytest.fixture
def files(tmp_path):
    (tmp_path / "in").mkdir()
    paths = [tmp_path / "in" / f"{n:02}.txt" for n in range(40)]
    for path in paths:
        path.write_text("x")
    return paths


def test_it_is_counted_cut_and_nested(files):
    source, world = Files(files[0].parent), World()
    assert Walk(source, world).survey().rows == 40
    for seed in range(5):
        done = world.run_at_random(source.then(lambda _: Range(0, 3)), random.Random(seed))
        assert sorted(done) == [((file,), n) for file in files for n in range(3)]
    assert world.run(Range(0, 2).then(lambda _: source), rows=7) == files * 2


def test_items_that_cannot_be_told_apart_get_no_shared_idempotency_key(files):
    world = World()
    page = world.read(Walk(Files(files[0].parent), world))
    page._slice.key = lambda index: (index,)
    page.items[1] = page.items[0]
    with pytest.raises(UsageError, match="very same object"):
        page.identity(page.items[0])


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_job_runs_over_it(app, files):
    @app.job(over=Files(files[0].parent), batch_size=7)
    def append(batch, ctx):
        for file in batch:
            file.write_text(file.read_text() + "y")

    assert app.run("append").state == "succeeded"
    assert {file.read_text() for file in files} == {"xy"}
