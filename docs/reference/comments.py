"""Prints a header with its plain comments turned into Doxygen's."""

import re
import sys
from pathlib import Path

# "// --- Title. Text", and the members from there to the next one or the public part's end.
SECTION = re.compile(
    r"^ *// --- ([^.:\n]*)[.:]? ?(.*\n(?: *//.*\n)*)((?s:.*?))(?=^ *// --- |^ private:|^};)", re.M
)


def escaped(comment: re.Match[str]) -> str:
    """Outside `code`, Doxygen would take <T> for a tag."""
    return re.sub(r"(`[^`]*`)|<", lambda match: match[1] or "&lt;", comment[0])


def for_doxygen(header: str) -> str:
    header = re.sub(r"^ *// NOLINT.*\n| *// NOLINT.*", "", header, flags=re.M)
    header = re.sub(r"// .*", escaped, header)
    header = re.sub(r"\A(?=// )", r"// \\file\n", header)
    header = SECTION.sub(r"// \\name \1\n// \2///@{\n\3///@}\n\n", header)
    header = re.sub(r"^ *//(?= |$)", "///", header, flags=re.M)
    return re.sub(r"(?<=[;,{]) +// |(?<=\}) +// (?!namespace)|(?<=\w)  // ", "  ///< ", header)


print(for_doxygen(Path(sys.argv[1]).read_text()), end="")
