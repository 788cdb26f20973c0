from harness import SOURCE, run, tool


def test_the_proto_passes_lint():
    run(tool("buf"), "lint", SOURCE / "proto")
