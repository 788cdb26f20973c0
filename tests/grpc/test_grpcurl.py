import base64
import os
import re
import struct

from harness import SOURCE, run, tool


def test_the_one_liners_in_the_docs_work(daemon):
    path = os.path.dirname(tool("grpcurl")) + ":" + os.environ["PATH"]
    script = re.search(
        r"## grpcurl.*?```sh\n(.*?)```", (SOURCE / "docs/protocol.md").read_text(), re.S
    )[1]
    output = run("bash", "-ec", script, env={"PATH": path, "TENSORD_SOCKET": daemon.socket}).stdout
    assert "tensord.v1.TensorService.Apply" in output
    assert base64.b64encode(struct.pack("3f", 5.5, 6.5, 7.5)).decode() in output
    assert base64.b64encode(bytes([6, 4])).decode() in output
    assert daemon.store.open("w").tolist() == [[1.5, 1.5, 1.5], [5.5, 6.5, 7.5]]
    assert daemon.store.bundle("model")["bias"].tolist() == [4, 5, 6]
