import torch
from hypothesis import given
from hypothesis import strategies as st

from accel.models.metrics import EntityCounter, entity_metrics

TAGS = ["B-A", "I-A", "E-A", "S-A", "O", "B-B", "I-B", "L-B", "U-B"]
NUMBER = st.integers(0, len(TAGS) - 1)


def spans(tags):
    found, is_open = [], False
    for place, tag in enumerate(tags):
        if is_open and tag[0] in "IEL" and tag[2:] == found[-1][2]:
            found[-1] = (found[-1][0], place, tag[2:])
        elif tag != "O":
            found.append((place, place, tag[2:]))
        is_open = tag[0] in "BI"
    return set(found)


@given(st.lists(st.lists(st.tuples(NUMBER, NUMBER, st.booleans(), st.booleans()), min_size=7, max_size=7), min_size=1))
def test_entities_are_counted_as_a_plain_scan_finds_them(rows):
    guess, label, is_right, is_word = torch.tensor(rows).unbind(-1)
    guess, label = guess.where(is_right == 0, label), label.where(is_word == 1, -100)
    predicted, actual = (
        {(row, span) for row, keep in enumerate(is_word == 1) for span in spans(TAGS[n] for n in tags[row][keep])}
        for tags in (guess, label)
    )
    assert EntityCounter(TAGS)(guess, label) == {
        "predicted_entities": len(predicted),
        "actual_entities": len(actual),
        "correct_entities": len(predicted & actual),
    }


def test_a_name_cut_short_is_wrong_and_other_tag_sets_are_left_alone():
    counts = EntityCounter(TAGS)(torch.tensor([[0, 1, 4, 4, 6]]), torch.tensor([[0, -100, 1, 4, 5]]))
    assert entity_metrics(counts) == {"entity_precision": 0.5, "entity_recall": 0.5, "entity_f1": 0.5}
    assert EntityCounter.understands(TAGS) and not EntityCounter.understands(["O", "NOUN"])
