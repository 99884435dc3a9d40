import pytest

from accel.data.collation import collate


@pytest.mark.parametrize(
    ("key", "padding"),
    [
        *[(key, -100) for key in ("labels", "label", "label_ids", "chosen_labels", "labels_2")],
        *[(key, 0) for key in ("tokens", "label_mask", "labels_attention_mask", "label_input_ids", "unlabelled")],
    ],
)
def test_fields_named_like_labels_are_padded_with_the_ignored_label(key, padding):
    assert collate([{key: [5, 6]}, {key: [7]}])[key].tolist() == [[5, 6], [7, padding]]


def test_fields_inside_labels_are_labels_but_scores_are_not():
    long = {"labels": {"ner": [1, 2], "mask": [1, 1]}, "soft_labels": [0.5, 0.5]}
    short = {"labels": {"ner": [3], "mask": [1]}, "soft_labels": [1.0]}
    batch = collate([long, short])
    assert batch["labels"]["ner"][1].tolist() == [3, -100]
    assert batch["labels"]["mask"][1].tolist() == [1, 0]
    assert batch["soft_labels"][1].tolist() == [1, 0]


@pytest.mark.parametrize("key", ["pos_tags", "targets"])
def test_padding_is_no_tag_unless_a_mask_shows_it(key):
    assert collate([{key: [1, 2]}, {key: [0]}])[key].tolist() == [[1, 2], [0, -100]]
    assert collate([{key: [1, 2], "mask": [1, 1]}, {key: [3], "mask": [1]}])[key].tolist() == [[1, 2], [3, 0]]
