"""Hold classes out of training, to measure how well a model rejects them."""

from collections.abc import Collection
from dataclasses import replace

from sarmtl.data.chip import UNSPLIT, Selection
from sarmtl.errors import UserError
from sarmtl.notes import NoteKind, create_note


def hold_out_classes(selection: Selection, class_names: Collection[str]) -> Selection:
    """Move the test chips of `class_names` to the split `unknown`, and drop their other chips.

    Raises:
        UserError: If one of `class_names` has no test chip in `selection`.
    """
    if not class_names:
        return selection
    test_splits = "test", "unknown", UNSPLIT
    assignments = list(zip(selection.chips, selection.parts, strict=True))
    tested_classes = {str(chip.label) for chip, name in assignments if name in test_splits}
    if missing_classes := sorted(set(class_names) - tested_classes):
        raise UserError(
            f"data.unknown_classes has {', '.join(missing_classes)}, but the classes of the test "
            f"chips are {', '.join(sorted(tested_classes))}."
        )
    text = f"Held out of training, and scored as unknown: {', '.join(class_names)}."
    notes = [*selection.notes, create_note(NoteKind.PROTOCOL, text)]
    remaining = replace(selection, chips=[], parts=[], notes=notes, complete=False)
    for chip, split_name in assignments:
        if chip.label not in class_names:
            remaining.add(chip, split_name)
        elif split_name in test_splits:
            remaining.add(chip, "unknown")
    return remaining
