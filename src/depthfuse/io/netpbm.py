"""Prevents decoders from rescaling the stored values of PGM and PFM files."""

import re

_SEPARATOR = rb"(?:\s|#[^\r\n]*+)++"
_PGM_HEADER = re.compile(rb"(P[25]%b\d++%b\d++%b)(\d{1,5})(?=\s)" % (_SEPARATOR, _SEPARATOR, _SEPARATOR))
_PFM_HEADER = re.compile(rb"(P[Ff]\s++\d++\s++\d++\s++-?)\+?[\d.]++(?:[eE][-+]?\d++)?")


def remove_header_scale(content: bytes) -> bytes:
    """Return a PGM's content with the largest maxval of its bit depth, or a PFM's with a scale of 1 or -1.

    Pillow and OpenCV divide by these numbers, which alters class ids and distances. The sign of a PFM's scale is its
    byte order. The content of any other format is returned unchanged.
    """
    if match := _PGM_HEADER.match(content):
        maxval = b"255" if int(match[2]) <= 255 else b"65535"
        return match[1] + maxval + content[match.end() :]
    if match := _PFM_HEADER.match(content):
        return match[1] + b"1" + content[match.end() :]
    return content
