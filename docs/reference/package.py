"""Runs pdoc on the package, with the compiled module's signatures taken from its stub.

package.py FOLDER
"""

import ast
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import pdoc
import tensord
from pdoc import doc

PACKAGE = Path(tensord.__file__).parent


class Annotation:
    """One as the stub writes it. The stub cannot be imported."""

    def __init__(self, text: str) -> None:
        self.text = re.sub(r"\b_(Bool|Int|Float)\b", lambda alias: alias[1].lower(), text)

    def __repr__(self) -> str:
        return self.text


def declare(member: doc.Doc[Any], declaration: ast.FunctionDef) -> None:
    declaration.decorator_list = []
    made: dict[str, Any] = {}
    exec("from __future__ import annotations\n" + ast.unparse(declaration), made)
    function = made[declaration.name]
    function.__annotations__ = {k: Annotation(v) for k, v in function.__annotations__.items()}
    if isinstance(member, doc.Function):
        declared = doc.Function(member.modulename, member.qualname, function, member.taken_from)
        member.signature = declared.signature
    elif isinstance(member, doc.Variable):
        member.annotation = function.__annotations__["return"]
    # nanobind begins a docstring with a signature of its own.
    if member.docstring.startswith((f"{member.name}(", "(self")):
        member.docstring = member.docstring.partition("\n\n")[2]


def declare_all(members: dict[str, doc.Doc[Any]], stub: ast.Module | ast.ClassDef) -> None:
    declared: set[str] = set()
    for node in stub.body:
        member = members.get(getattr(node, "name", ""))
        if member is None:
            continue
        is_compiled = getattr(member, "obj", None) is vars(tensord._native).get(member.name, ...)
        if isinstance(node, ast.ClassDef) and isinstance(member, doc.Class) and is_compiled:
            declare_all(member.members, node)
        elif isinstance(node, ast.FunctionDef) and node.name in declared:
            arguments = Annotation(ast.unparse(node.args))
            member.docstring += f"\n\nAlso: `{node.name}({arguments})`"
        elif isinstance(node, ast.FunctionDef) and (is_compiled or isinstance(stub, ast.ClassDef)):
            declare(member, node)
            declared.add(node.name)


# The package gives its classes its own name, but pdoc needs that of the file with their source.
for path in PACKAGE.glob("_[a-z]*.py"):
    for name in set(re.findall(r"^class (\w+)", path.read_text(), re.M)) & set(tensord.__all__):
        public = getattr(tensord, name)
        if public is not getattr(tensord._native, name, None):
            public.__module__ = f"tensord.{path.stem}"

# It then shows the annotation as it is written, and a lambda without its source.
warnings.filterwarnings("ignore", "Error parsing (type annotation|source code)")
stub = ast.parse((PACKAGE / "_native.pyi").read_text())
declare_all(doc.Module.from_name("tensord").members, stub)
pdoc.render.configure(docformat="markdown", show_source=False)
pdoc.pdoc("tensord", "tensord.checkpoint", "tensord.data", output_directory=Path(sys.argv[1]))
