"""The fields by which a record, a turn or a part says that it is not to be learned, or is about more than text."""

import re
from typing import Any

from ....errors import UserError
from .values import Fields, shown

# Each trainer's flag, and the value of it that means "learn this".
FLAGS = dict.fromkeys(["weight", "train", "training", "trainable", "loss", "loss_mask"], True) | {"masked": False}
_RATINGS = ("label", "kto_tag")  # Preference data marks a bad reply with these.
# In another name, such a word may mean either: a `mask` of 1 keeps a turn in some trainers, and drops it in others.
_DOUBTFUL = re.compile(r"((?<![a-zA-Z])|(?=[A-Z]))(?i:loss|mask|train|learn|weight|ignor|skip|exclud|label)")
_TRUTH = {"true": True, "1": True, "false": False, "0": False, "0.0": False}
_MEDIA = re.compile(r"(?i)(image|img|audio|video)(s|_?(url|path|file|base64|bytes|data)s?)?|attachments")


def take_flags(turn: Fields) -> dict[str, bool]:
    """Removes the flags of a turn or a part. Returns whether each says to learn it, and refuses one that is unclear."""
    flags = {}
    for name, value in list(turn.items()):
        if name in FLAGS and value not in (0, 1):
            raise UserError(f"A message has the {name} {shown(value)}. It must be 1 or true, or 0 or false.")
        if name in FLAGS:
            flags[name] = turn.pop(name) == FLAGS[name]
        elif _DOUBTFUL.search(name) and _may_be_a_flag(value):
            raise UserError(
                f"A message has {name!r}, which may say what is to be learned. Turns are learned whole: mark one "
                "with \"train\": false, or use 'segments'. If the field means something else, rename it."
            )
    return flags


def check_is_wanted(record: Fields, *, is_document: bool, names_its_field: bool) -> None:
    """A `label` may also be a class: any of a document whose field the user has named, and otherwise only a 0."""
    if is_document and names_its_field:
        return
    for name, value in record.items():
        is_off = name in FLAGS and (_truth(value) is (not FLAGS[name]) or isinstance(value, list))
        is_bad = name in _RATINGS and _truth(value) is False
        is_zero = is_bad and str(value).strip().lower() != "false"
        if is_off or (is_bad and not (is_zero and (is_document or names_its_field))):
            otherwise = "name the field to learn with text_field" if is_zero or is_document else "rename it"
            raise UserError(
                f"Its {name!r} is {shown(value)}, which marks what should not be learned. Remove such records, or "
                f"leave them out with --config.skip_bad_records=true. If the field means something else, {otherwise}."
            )


def check_is_only_text(fields: Fields, what: str) -> None:
    if media := [name for name, value in fields.items() if _MEDIA.fullmatch(name) and value]:
        raise UserError(f"{what} is about its {media[0]!r}, and these models read only text.")


def _truth(value: Any) -> bool | None:
    """A CSV file spells its booleans as text."""
    return _TRUTH.get(str(value).strip().lower())


def _may_be_a_flag(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, list) and bool(value)) or _truth(value) is not None
