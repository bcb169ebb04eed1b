"""Discovery of a dataset in any directory layout, from the names and contents of its files.

`directory_dataset.open_directory_dataset` runs these steps on the directories that `io.directory_scan` has listed:

1. `path_parser` reads each directory's path as a file kind, a split and a sequence.
2. `file_classifier` assigns each file to a group of images, depth maps, masks or annotations (`file_groups`), with the
   help of `metadata_files`, `path_patterns` and `annotation_files`.
3. `image_index` numbers the images, and looks them up by sequence or by path.
4. `file_matcher` matches the other files to the images. `match_conflicts` handles an image with several matches, and
   `exported_copies` an image that an annotation tool has copied. `object_masks` rejects masks of single objects, and
   `config_settings` looks up the YAML keys that state what the files' values mean.
5. `unused_files` reports files that appear to be data but are not used.
6. `split_lists` reads the splits that list files define. Each image then becomes one sample for each of its splits.
7. `class_assignment` determines the mask and box classes, from the lists that `class_list_resolver` selects.
8. `instance_files` adds the objects of instance-id images, and their classes.

Where the files are ambiguous, a step reports an error with lines for dataset.yaml, which `config_suggestions` builds.
"""
