"""The dtypes without arithmetic, over gRPC and in tensorctl."""

import json

import numpy as np
import pytest
import tensord_pb2 as pb
from harness import refused


@pytest.mark.parametrize("dtype", ["float8_e8m0fnu", "float6_e3m2fn_packed"])
def test_bytes_travel_and_ops_are_refused(launch, daemon, token_file, dtype):
    source = launch("--listen", "127.0.0.1:0", "--token-file", token_file)
    data = np.uint8([0, 127, 255])
    source.rpc.Create(pb.CreateRequest(name="x", shape=[3], dtype=f"D_TYPE_{dtype.upper()}"))
    assert source.write("x", data) == 1
    with refused("UNIMPLEMENTED", "only stored"):
        source.add("x")
    with refused("UNIMPLEMENTED", "only stored"):
        source.write("x", np.ones(3, "f4"), dtype=pb.D_TYPE_FLOAT32)
    assert "only stored" in source.ctl("op", "x", "add_", "1", status=1).stderr
    assert (source.store.open("x").version, source.store.open("x").torn) == (1, False)

    daemon.ctl("pull", "x", "--from", source.address, "--token-file", token_file)
    assert daemon.read("x", "uint8").tolist() == data.tolist()
    assert dtype in daemon.ctl("ls").stdout
    assert daemon.ctl("cat", "x").stdout == "[0x00, 0x7f, 0xff]\n"
    assert json.loads(daemon.ctl("--json", "cat", "x").stdout)["data"] == ["0x00", "0x7f", "0xff"]
