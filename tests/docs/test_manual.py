"""The manual's examples run as written, and its links lead somewhere.

A page's Python blocks are one program, which starts with nothing defined, in an empty folder and
with an empty store. A block that cannot run here says why in its first line: `# Needs a GPU.`
"""

import importlib.util
import os
import re
import sys
from pathlib import Path

import pytest
from harness import BUILD, PATIENCE, SOURCE, run

PAGES = sorted(str(path.relative_to(SOURCE)) for path in SOURCE.glob("docs/*.md"))
PAGES += ["CHANGELOG.md", "README.md"]
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.M | re.S)

# How many Python blocks of each page run, and how many need something that is not here.
BLOCKS = {
    "README.md": (5, 1),
    "docs/atomic.md": (2, 0),
    "docs/bundles.md": (3, 0),
    "docs/channels.md": (7, 0),
    "docs/checkpoints.md": (3, 0),
    "docs/cuda.md": (0, 3),
    "docs/data-loader.md": (1, 0),
    "docs/distributed-checkpoints.md": (1, 0),
    "docs/files.md": (2, 0),
    "docs/locks.md": (3, 0),
    "docs/machines.md": (1, 1),
    "docs/models.md": (1, 2),
    "docs/python.md": (3, 0),
    "docs/serving.md": (1, 0),
    "docs/states.md": (2, 0),
    "docs/tables.md": (4, 0),
}

# What torchrun gives the only rank of a job.
ONE_RANK = {
    "RANK": "0",
    "WORLD_SIZE": "1",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "0",
    "GLOO_SOCKET_IFNAME": "lo",
}


def blocks(page, language):
    """Each block's number of lines before it on the page, and its code."""
    text = (SOURCE / page).read_text()
    return [
        (text.count("\n", 0, match.start(3)), re.sub(f"(?m)^{match[1]}", "", match[3]))
        for match in FENCE.finditer(text)
        if match[2] == language
    ]


def can_run(code):
    return not code.startswith("# Needs ")


def run_python_of(page, daemon, folder):
    program = ""
    for lines_before, code in blocks(page, "python"):
        if can_run(code):  # A traceback then has the page's line numbers.
            program += "\n" * (lines_before - program.count("\n")) + code
    (folder / "page.py").write_text(program + "print('the end')\n")
    env = os.environ | ONE_RANK | {"TENSORD_SOCKET": str(daemon.socket)}
    # An example that blocks is aborted, and faulthandler says where it was.
    command = "timeout", "--signal=ABRT", PATIENCE, sys.executable, "-X", "faulthandler", "page.py"
    assert run(*command, cwd=folder, env=env).stdout.endswith("the end\n")


def test_every_python_block_is_counted():
    found = {}
    for page in PAGES:
        if codes := [code for _, code in blocks(page, "python")]:
            found[page] = sum(map(can_run, codes)), sum(not can_run(code) for code in codes)
            for code in codes:
                compile(code, page, "exec")
    assert found == BLOCKS


@pytest.mark.parametrize("page", [page for page, (runs, _) in BLOCKS.items() if runs])
def test_the_python_runs(page, launch, tmp_path_factory):
    daemon = launch("--memory-limit", "1GiB", "--data-dir", tmp_path_factory.mktemp("data"))
    run_python_of(page, daemon, tmp_path_factory.mktemp("page"))


def test_the_readmes_cpp_shares_a_tensor_with_its_python(launch, tmp_path):
    daemon = launch("--data-dir", tmp_path / "data")
    ((_, code),) = blocks("README.md", "cpp")
    (tmp_path / "example.cc").write_text(code)
    flags = f"-I{SOURCE}/include", f"-L{BUILD}/lib", f"-Wl,-rpath,{BUILD}/lib", "-ltensord"
    run("c++", "-std=c++20", "-Wall", "-Werror", "example.cc", *flags, cwd=tmp_path)
    run_python_of("README.md", daemon, tmp_path)
    run(tmp_path / "a.out", env=os.environ | {"TENSORD_SOCKET": str(daemon.socket)})
    weights = daemon.store.open("weights")
    assert weights[0, :3].tolist() == [43, 43, 2]
    assert weights[9:11, 0].tolist() == [2, 1]


def test_the_cpp_of_elements_and_of_other_libraries_runs(daemon, tmp_path):
    codes = [
        code for _, code in blocks("docs/cpp.md", "cpp")[1:] + blocks("docs/cpp-interop.md", "cpp")
    ]
    assert len(codes) == 4
    headers = "iostream tensord/eigen.h tensord/tensord.h tensord/torch.h torch/nn/modules/linear.h"
    program = "".join(f"#include <{header}>\n" for header in headers.split())
    program += (
        "int main() { auto store = tensord::connect();"
        + "".join(f"{{{code}}}" for code in codes)
        + "}"
    )
    torch = Path(importlib.util.find_spec("torch").origin).parent
    includes = (
        SOURCE / "include",
        "/usr/include/eigen3",
        torch / "include",
        torch / "include/torch/csrc/api/include",
    )
    flags = [f"-I{folder}" for folder in includes]
    flags += [f"{flag}{folder}/lib" for folder in (BUILD, torch) for flag in ("-L", "-Wl,-rpath,")]
    run(
        "c++",
        "-std=c++20",
        "-xc++",
        "-",
        *flags,
        "-ltensord",
        "-ltorch_cpu",
        "-lc10",
        input=program,
        cwd=tmp_path,
    )
    printed = run(
        tmp_path / "a.out", env=os.environ | {"TENSORD_SOCKET": str(daemon.socket)}
    ).stdout
    assert "shape=[3, 640]" in printed
    assert (daemon.store["grid"][2, 5].item(), daemon.store["m"][:, 1].tolist()) == (0.5, [0, 0, 0])


def prose(path):
    return FENCE.sub("", path.read_text())


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.M)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_link_leads_somewhere():
    links = [
        (SOURCE / page, *target.partition("#")[::2])
        for page in PAGES
        for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(SOURCE / page))
    ]
    assert links
    for page, file, anchor in links:
        path = page.parent / file if file else page
        assert path.exists(), f"{page} links to {file}"
        assert not anchor or anchor in anchors(path), f"{page} links to {file}#{anchor}"
