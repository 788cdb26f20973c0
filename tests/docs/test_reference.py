"""scripts/reference has every public name, with its comment."""

import html
import re

import tensord
from harness import SOURCE, run


def text_of(*pages):
    markup = " ".join(page.read_text() for page in pages)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup)).split())


def test_the_reference(tmp_path):
    run(SOURCE / "scripts/reference", tmp_path)
    cpp = text_of(*tmp_path.glob("cpp/*.html"))
    headers = "".join(path.read_text() for path in SOURCE.glob("include/tensord/*.h"))
    public = re.sub(r"(?s)namespace internal \{.*?// namespace internal", "", headers)
    for name in re.findall(r"^class TENSORD_API (\w+)", public, re.M):
        assert f"tensord::{name} Class Reference" in cpp
    for comment in [
        "A torn tensor throws Torn, except inside a guard",  # Of a section.
        "True, except for a field of a received message",  # After a member.
        "views of the bundle's members",  # In an optional header.
        "those of your own <dlpack/dlpack.h>",  # Of a file.
    ]:
        assert comment in cpp
    assert "NOLINT" not in text_of(tmp_path / "cpp/classtensord_1_1Tensor.html")

    page = tmp_path / "python/tensord.html"
    anchors = set(re.findall(r' id="([\w.]+)"', page.read_text()))
    assert anchors >= set(tensord.__all__) - {"distributed"} | {"Tensor.add_", "Store.publish"}
    assert "def add_(self, other: _Operand, *, alpha: complex = 1)" in text_of(page)
    assert "(unknown)" not in text_of(page)
    for documented in tensord.Store.channel, tensord.Tensor.numpy, tensord.Tensor.t:
        assert documented.__doc__.strip().splitlines()[-1].strip()[-20:] in text_of(page)
