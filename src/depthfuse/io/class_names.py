"""Normalization of class names, so that different spellings of one name compare equal."""

import re
import unicodedata


def normalize_class_name(text: str) -> str:
    """Return `text` in Unicode NFC form, stripped, and with each run of whitespace replaced by one space."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def get_class_key(name: str) -> str:
    """Return `name` without case and separators, in which releases of a dataset differ (`tv/monitor`, `tvmonitor`)."""
    return re.sub(r"[\s_/-]", "", normalize_class_name(name)).casefold()
