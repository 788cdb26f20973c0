"""The calls on values with tensors on a GPU, which here is the simulated one."""

import numpy as np
import pytest
import tensord_pb2 as pb
from harness import BUILD, MIB, TENSORCTL, refused, run

SIMULATED = {"LD_LIBRARY_PATH": str(BUILD / "simulated"), "CUDA_VISIBLE_DEVICES": "0"}
pytestmark = pytest.mark.skipif(not (BUILD / "simulated").exists(), reason="needs the CUDA Toolkit")


@pytest.mark.parametrize("sharing", ["vmm", "ipc"])
def test_values_travel_to_and_from_a_gpu(launch, token_file, sharing):
    daemon = launch(
        "--cuda-sharing",
        sharing,
        "--listen",
        "127.0.0.1:0",
        "--token-file",
        token_file,
        env=SIMULATED,
    )
    entry = daemon.rpc.Create(pb.CreateRequest(name="x", shape=[2, MIB // 2], device="cuda")).entry
    assert entry.segment.gpu.device_uuid
    assert not entry.segment.shm_name
    values = np.arange(MIB, dtype="f4").reshape(2, -1)
    daemon.write("x", values)
    _stream, granted = daemon.lock(write=["x"])
    daemon.add("x", 0.5, slice=[pb.Slice(), pb.Slice(step=2)], lock_token=granted.lock_token)
    daemon.unlock(granted)
    values[:, ::2] += 0.5
    np.testing.assert_array_equal(daemon.read("x"), values)
    np.testing.assert_array_equal(
        daemon.read("x", slice=[pb.Slice(), pb.Slice(index=2)]), values[:, 2]
    )
    assert daemon.ctl("cat", "x", "--slice", "0,:3", env=SIMULATED).stdout == "[0.5, 1.0, 2.5]\n"

    daemon.rpc.Put(
        pb.PutRequest(name="put", shape=[3, 2], data=values[0, :6].tobytes(), device="cuda")
    )
    assert daemon.store.list("put")[0].device != "cpu"
    assert daemon.read("put", rows={"values": [2, 0]}).tolist() == [[4.5, 5], [0.5, 1]]

    members = [pb.Member(key="k", dtype=pb.D_TYPE_FLOAT32, shape=values.shape)]
    daemon.rpc.Publish(
        iter([pb.PublishRequest(name="b", members=members, device="cuda", data=values.tobytes())])
    )
    copy = launch(env=SIMULATED)
    run(
        TENSORCTL,
        "--socket",
        copy.socket,
        "pull",
        "b",
        "--from",
        daemon.address,
        "--token-file",
        token_file,
        "--device",
        "cuda",
        env=SIMULATED,
    )
    assert copy.store.list()[0].device.startswith("GPU-")
    np.testing.assert_array_equal(copy.read("b:k"), values)


def test_a_gpus_bundles_keep_versions_and_are_evicted_but_do_not_persist(launch, tmp_path):
    daemon = launch("--cuda-memory-limit", "8MiB", "--data-dir", tmp_path, env=SIMULATED)

    def publish(name, value, **fields):
        members = [pb.Member(key="k", dtype=pb.D_TYPE_UINT8, shape=[2 * MIB])]
        data = bytes([value]) * (2 * MIB)
        request = pb.PublishRequest(name=name, members=members, device="cuda", data=data, **fields)
        return daemon.rpc.Publish(iter([request]))

    with refused("UNIMPLEMENTED", "only for host memory"):
        publish("run", 1, persist=True)
    daemon.store.publish("host", {"w": np.ones(MIB)}, evictable=True)
    for value in (1, 2):
        publish("run", value, keep=2)
    for name in "abcd":
        publish(name, 3, evictable=True)
    assert [entry.name for entry in daemon.store.list()] == ["c", "d", "host", "run"]
    daemon.store.rollback("run")
    assert (daemon.read("run:k", "uint8") == 1).all()
