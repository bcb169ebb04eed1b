"""Generated train/val splits, and split lists."""

from pathlib import Path

import numpy as np
import pytest
from dataset_writers import ValidatedDataset, write_file, write_images
from scenes import generate_scene, save_image

from depthfuse.datasets.splits import save_split


def write_unsplit_dataset(frame_count):
    frames = [("", index) for index in range(frame_count)]
    return write_images("data", "rgb/{index}.png", mask="masks/{index}.png", frames=frames)


def get_val_indices(validated, parse_index=int):
    """Return the sorted frame indices of the val split. `parse_index` extracts the index from a file's stem."""
    samples = validated.dataset.select_splits(["val"]).samples
    return sorted(parse_index(Path(sample.name).stem) for sample in samples)


def assert_contiguous(indices, expected_count):
    assert len(indices) == expected_count
    assert indices == list(range(indices[0], indices[0] + expected_count))


def test_generated_val_split_is_a_contiguous_fifth():
    assert_contiguous(get_val_indices(ValidatedDataset(write_unsplit_dataset(20))), 4)


def test_generated_split_is_deterministic():
    root = write_unsplit_dataset(20)
    assert get_val_indices(ValidatedDataset(root)) == get_val_indices(ValidatedDataset(root))


def test_label_studio_hash_prefixes_do_not_affect_the_frame_order():
    for index, prefix in enumerate(np.random.default_rng(0).integers(2**28, 2**32, 20)):
        file_name = f"{prefix:x}-{index}.png"
        write_images("data", f"rgb/{file_name}", mask=f"masks/{file_name}", frames=[("", index)])
    val_indices = get_val_indices(ValidatedDataset("data"), lambda stem: int(stem.partition("-")[2]))
    assert_contiguous(val_indices, 4)


def test_eight_digit_counter_is_not_treated_as_a_hash_prefix():
    frames = [("", index) for index in range(20)]
    root = write_images("data", "rgb/{index:08d}_left.png", "depth/{index:08d}_left.png", frames=frames)
    val_indices = get_val_indices(ValidatedDataset(root), lambda stem: int(stem.removesuffix("_left")))
    assert_contiguous(val_indices, 4)


def test_split_is_generated_if_train_txt_lists_every_image():
    root = write_unsplit_dataset(10)
    write_file(root / "train.txt", "\n".join(map(str, range(10))))
    assert len(get_val_indices(ValidatedDataset(root))) == 2


def test_generated_split_has_each_class_in_both_splits_if_possible():
    root = write_unsplit_dataset(40)
    indices_by_rare_class = {3: (0, 1, 2, 3, 4), 4: (36, 37, 38, 39), 5: (20,)}
    for class_id, indices in indices_by_rare_class.items():
        for index in indices:
            mask = generate_scene(index).mask
            mask[mask == 1] = class_id
            save_image(root / f"masks/{index}.png", mask)
    val_indices = get_val_indices(ValidatedDataset(root))
    splits_by_class = {
        class_id: {"val" if index in val_indices else "train" for index in indices}
        for class_id, indices in indices_by_rare_class.items()
    }
    assert splits_by_class == {3: {"train", "val"}, 4: {"train", "val"}, 5: {"train"}}


@pytest.fixture
def sequences_root():
    """An unsplit dataset of six sequences, each with up to four consecutive frames."""
    frames = [(f"room{index // 4}", index) for index in range(22)]
    return write_images("data", "{split}/rgb/{index}.png", mask="{split}/masks/{index}.png", frames=frames)


def test_generated_val_split_is_one_sequence(sequences_root):
    val_indices = get_val_indices(ValidatedDataset(sequences_root))
    assert len({index // 4 for index in val_indices}) == 1


def test_saved_split_is_read_back_from_the_dataset_directory(sequences_root):
    generated = ValidatedDataset(sequences_root)
    save_split(generated.dataset, sequences_root)
    reloaded = ValidatedDataset(sequences_root)
    assert get_val_indices(reloaded) == get_val_indices(generated)
    assert not reloaded.validation.is_auto_split


def test_image_in_no_split_list_gives_a_warning():
    root = write_unsplit_dataset(5)
    write_file(root / "train.txt", "0\n1\n2\n")
    write_file(root / "val.txt", "3\n")
    assert "4.png is in none of the splits" in ValidatedDataset(root).warnings


def test_split_list_entry_without_an_image_is_an_error():
    root = write_unsplit_dataset(5)
    write_file(root / "train.txt", "0\n1\n2\n")
    write_file(root / "val.txt", "3\n\n9\n")
    assert "val.txt line 3 has 9" in ValidatedDataset(root).errors
