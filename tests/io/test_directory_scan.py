"""Listing a directory tree that has symbolic links."""

from itertools import combinations, permutations

import pytest

from depthfuse.errors import FileError
from depthfuse.io.directory_scan import scan_directories


def create_links(root, index_pairs):
    """Create a link from the first to the second directory of each pair."""
    for source, target in index_pairs:
        for index in (source, target):
            (root / f"d{index}").mkdir(exist_ok=True)
        (root / f"d{source}" / f"to_{target}").symlink_to(root / f"d{target}")


def test_directories_that_link_to_each_other_are_refused(tmp_path):
    create_links(tmp_path, permutations(range(8), 2))
    with pytest.raises(FileError, match="form a cycle"):
        scan_directories(tmp_path)


def test_deeply_nested_links_without_a_cycle_are_refused(tmp_path):
    create_links(tmp_path, combinations(range(8), 2))
    with pytest.raises(FileError, match="over 4 nested symbolic links"):
        scan_directories(tmp_path)


def test_deeply_nested_directories_are_refused(tmp_path):
    tmp_path.joinpath(*"d" * 65).mkdir(parents=True)
    with pytest.raises(FileError, match="over 64 directories deep"):
        scan_directories(tmp_path)


def test_shared_directory_is_listed_under_each_link(tmp_path):
    create_links(tmp_path, [(0, 2), (1, 2)])
    paths = ["/".join(directory.parts) for directory in scan_directories(tmp_path)]
    assert paths == ["", "d0", "d0/to_2", "d1", "d1/to_2", "d2"]


def test_link_to_its_own_directory_is_skipped(tmp_path):
    create_links(tmp_path, [(0, 0)])
    assert [directory.parts for directory in scan_directories(tmp_path)] == [(), ("d0",)]
