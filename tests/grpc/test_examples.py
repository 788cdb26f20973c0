"""The clients that have nothing but the .proto."""

import os
import shutil
import sys
from pathlib import Path

from harness import BUILD, SOURCE, run

EXAMPLES = SOURCE / "examples/grpc"


def test_python(daemon):
    output = run(
        sys.executable,
        EXAMPLES / "client.py",
        daemon.socket,
        env={"PYTHONPATH": BUILD / "tests/stubs"},
    ).stdout
    assert output.splitlines() == [
        "through gRPC: [0.0, 1.0, 2.0, 30.0, 40.0, 50.0]",
        "through mmap: [52.0, 11.0, 12.0, 40.0, 50.0, 60.0]",
        "published: [0.0, 1.0, 2.0, 3.0, 4.0, 5.0]",
        "described: ['weight'] {'step': '1'}",
    ]
    tensor = daemon.store.open("from-python")
    assert (tensor[0, 0].item(), tensor.version, tensor.torn) == (52, 3, False)


def test_go(daemon, tmp_path):
    (tmp_path / "src").mkdir()
    run(
        "protoc",
        "-I",
        SOURCE / "proto",
        "--go_out=src",
        "--go-grpc_out=src",
        "tensord/v1/tensord.proto",
        cwd=tmp_path,
    )
    shutil.copy(EXAMPLES / "client.go", tmp_path)
    # With Debian's packages of the libraries, so that nothing is fetched.
    go = {
        "cwd": tmp_path,
        "env": os.environ | {"GO111MODULE": "off", "GOPATH": f"{tmp_path}:/usr/share/gocode"},
    }
    assert run("gofmt", "-d", "client.go", **go).stdout == ""
    run("go", "vet", "client.go", **go)
    assert run("go", "run", "client.go", daemon.socket, **go).stdout.splitlines() == [
        "watched: EVENT_TYPE_CREATED from-go",
        "through gRPC: [0 2 4 6 8 10]",
        "shape: [2 3]",
        "through mmap: [43 3 5 7 9 11]",
        "version: 3",
        "rows: [4 5 0 1]",
        "row: second [0.75]",
        "job 0: [0 7]",
        "job 1: [1 7]",
    ]
    assert daemon.store.table("go/docs")[0] == {"score": 0.25, "text": "first"}


def test_java(launch, token_file, tmp_path):
    daemon = launch("--listen", "127.0.0.1:0", "--token-file", token_file)
    plugin = "--plugin=protoc-gen-grpc-java=/usr/bin/grpc_java_plugin"
    outputs = ["--java_out=.", "--grpc-java_out=."]
    run(
        "protoc", "-I", SOURCE / "proto", plugin, *outputs, "tensord/v1/tensord.proto", cwd=tmp_path
    )
    # Debian's packages, as above.
    jars = ("grpc-*", "netty-*", "protobuf", "guava", "perfmark-api", "geronimo-annotation-*")
    found = [str(path) for jar in jars for path in Path("/usr/share/java").glob(f"{jar}.jar")]
    java = ["-cp", ":".join([".", *found])]
    run("javac", *java, "-d", ".", EXAMPLES / "Client.java", cwd=tmp_path)
    assert run(
        "java", *java, "Client", daemon.address, token_file, cwd=tmp_path
    ).stdout.splitlines() == [
        "rows: [4.0, 5.0, 0.0, 1.0]",
        "row: second [0.5, 0.5]",
        "job 0: [0.0, 7.0]",
        "job 1: [1.0, 7.0]",
    ]
    assert daemon.store.open("java/matrix").tolist() == [[0, 1], [2, 3], [4, 5]]
