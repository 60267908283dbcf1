"""Validation of the user's category, and the common categories that are its negative prompts or its hyponyms."""

import re

from viewgraph.core.errors import UserError

MAX_CATEGORY_LENGTH = 80
# The negative prompts. Stored detectors have a row for each, in this order.
COMMON_CATEGORIES = [
    *("person", "group of people", "dog", "cat", "horse", "cow", "bird", "fish", "insect", "flower", "tree"),
    *("landscape", "beach", "street", "building", "house", "room", "kitchen", "table", "chair", "sofa", "bed"),
    *("car", "bus", "truck", "train", "aeroplane", "boat", "bicycle", "motorcycle", "bottle", "cup", "meal"),
    *("shoe", "bag", "book", "phone", "computer", "television", "toy", "statue", "painting", "sign", "document"),
    *("logo", "map", "tool", "machine", "musical instrument", "piece of clothing"),
]
# From a regular expression for general nouns to the common categories that are their hyponyms.
HYPONYMS = {
    "vehicle|transport|transportation": "car bus truck train aeroplane boat bicycle motorcycle",
    "automobile|auto": "car truck",
    "bike|cycle|two-wheeler|two wheeler": "bicycle motorcycle",
    "craft": "aeroplane boat",
    "animal|creature|wildlife|fauna": "dog cat horse cow bird fish insect",
    "mammal|quadruped": "dog cat horse cow",
    "pet": "dog cat bird fish",
    "livestock": "horse cow bird",
    "plant|flora": "flower tree",
    "furniture|furnishing": "table chair sofa bed",
    "seat|seating": "chair sofa",
    "container|vessel|packaging": "bottle cup bag",
    "tableware|drinkware|kitchenware|glassware": "bottle cup",
    "device|electronic|appliance|gadget|equipment|screen": "phone computer television machine",
    "clothing|apparel|accessory|accessorie|footwear": "shoe bag",
    "artwork|art": "statue painting",
    "building|structure": "building house",
}


def normalize_category(category: str | None) -> str | None:
    """Return `category` in lower case with single spaces. Raise UserError unless it is one short noun."""
    if category is None:
        return None
    if not isinstance(category, str) or _has_several_nouns(category):
        raise UserError(
            f"--category takes one noun, and {category!r} names several.\n"
            "Build a model for each category, or give a noun that covers them all, such as vehicle."
        )
    noun = _normalize_text(category)
    if not 0 < len(noun) <= MAX_CATEGORY_LENGTH:
        raise UserError(
            f"--category takes a short noun, such as car or office chair: 1 to {MAX_CATEGORY_LENGTH} characters, "
            f"not {len(noun)}."
        )
    return noun


def find_hyponyms(category: str) -> list[str]:
    """Return the COMMON_CATEGORIES that are hyponyms of `category`, which is matched by its last words."""
    for pattern, hyponyms in HYPONYMS.items():
        if re.search(rf"(?:^| )(?:{pattern})s?$", category):
            return hyponyms.split()
    return []


def _normalize_text(text: str) -> str:
    return " ".join(text.lower().split())


def _has_several_nouns(category: str) -> bool:
    """Return whether `category` has a list separator, or is a conjunction of known categories."""
    if re.search(r"[,;|/]", category):
        return True
    conjuncts = re.split(r" (?:and|or|&|\+) ", _normalize_text(category))
    return len(conjuncts) > 1 and all(_is_known_category(conjunct.removeprefix("a ")) for conjunct in conjuncts)


def _is_known_category(noun: str) -> bool:
    is_common = any(re.fullmatch(rf"{category}(?:e?s)?", noun) for category in COMMON_CATEGORIES)
    return is_common or bool(find_hyponyms(noun))
