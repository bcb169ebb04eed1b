"""Parses the XML files of PASCAL VOC and CVAT."""

from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import fromstring

from depthfuse.errors import FileError
from depthfuse.io.files import read_bytes


def read_xml_root(path: str, expected_tag: str, fix: str) -> Element:
    """Return the file's root element. Raise FileError for invalid XML, or a root other than `expected_tag`."""
    try:
        root = fromstring(read_bytes(path).lstrip())
    except DefusedXmlException:
        raise FileError(path, "declares entities, which can expand to any size.", fix) from None
    except (ParseError, ValueError, LookupError) as error:
        raise FileError(path, f"is not valid XML ({error}).", fix) from None
    tag_without_namespace = root.tag.rpartition("}")[2]
    if tag_without_namespace.lower() != expected_tag:
        raise FileError(path, f"has the root element <{root.tag}>, not <{expected_tag}>.", fix)
    return root
