"""Read, Write, Apply and Publish."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensord_pb2 as pb
import torch
from harness import MIB, PATIENCE, eventually, refused, scalar


def array(values):
    dtype = getattr(pb, "D_TYPE_" + values.dtype.name.upper())
    return pb.Operand(array=pb.Array(dtype=dtype, shape=values.shape, data=values.tobytes()))


def stored(name, *slices):
    return pb.Operand(tensor=pb.TensorRef(name=name, slice=slices))


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (5,), (3, 1_000_003), (16 * MIB,)])
def test_a_round_trip_fits_a_stock_clients_limits(daemon, shape):
    values = np.random.default_rng(0).random(shape, np.float32)
    daemon.rpc.Create(pb.CreateRequest(name="x", shape=shape))
    assert daemon.write("x", values) == 1
    np.testing.assert_array_equal(daemon.store.open("x").numpy(), values, strict=True)
    np.testing.assert_array_equal(daemon.read("x"), values, strict=True)


@pytest.mark.parametrize(
    ("slices", "index"),
    [
        ([pb.Slice(index=-1)], np.s_[-1]),
        ([pb.Slice(), pb.Slice(start=1, step=2)], np.s_[:, 1::2]),
        ([pb.Slice(stop=-1), pb.Slice(index=0), pb.Slice(start=-2, stop=99)], np.s_[:-1, 0, -2:99]),
        ([pb.Slice(stop=0)], np.s_[:0]),
    ],
)
def test_slices_are_pythons(daemon, slices, index):
    values = np.arange(60, dtype=np.int16).reshape(3, 4, 5)
    x = daemon.store.put("x", values)
    np.testing.assert_array_equal(
        daemon.read("x", "int16", slice=slices), values[index], strict=True
    )
    values[index] *= -1
    daemon.write("x", values[index].astype("f8"), step=3, slice=slices, dtype=pb.D_TYPE_FLOAT64)
    assert x.tolist() == values.tolist()


def test_a_transposed_member_is_read_in_row_major_order(daemon):
    base = np.arange(2_000_000, dtype=np.float32).reshape(1000, 2000)
    daemon.store.publish("b", {"base": base, "t": base.T})
    np.testing.assert_array_equal(daemon.read("b:t"), base.T)


def test_a_bad_write_changes_nothing(daemon):
    x = daemon.store.create("x", 4, fill=7)
    daemon.store.create("flags", 1, "bool")
    daemon.store.publish("b", {"k": np.ones(1)})
    daemon.store.channel("c", 1)
    ones = np.ones(4, np.float32)
    for code, text, name, values, fields in [
        ("INVALID_ARGUMENT", "has 12 bytes but must have 16", "x", ones[:3], {}),
        ("INVALID_ARGUMENT", "more than the 16 bytes", "x", np.ones(5, np.float32), {}),
        ("INVALID_ARGUMENT", "2 dimensions", "x", ones, {"slice": [pb.Slice(), pb.Slice()]}),
        ("INVALID_ARGUMENT", "not both", "x", ones, {"slice": [pb.Slice(index=0, stop=1)]}),
        ("INVALID_ARGUMENT", "out of range", "x", ones, {"slice": [pb.Slice(index=4)]}),
        ("INVALID_ARGUMENT", "0 or 1", "flags", np.uint8([2]), {}),
        ("INVALID_ARGUMENT", "NAME:KEY", "b", ones, {}),
        ("INVALID_ARGUMENT", "channel", "c", ones, {}),
        ("NOT_FOUND", '"y"', "y", ones, {}),
        ("NOT_FOUND", "no member", "b:z", ones, {}),
        ("ABORTED", "at version 0 but version 3", "x", ones, {"if_version": 3}),
        ("FAILED_PRECONDITION", "token", "x", ones, {"lock_token": "guess"}),
    ]:
        with refused(code, text):
            daemon.write(name, values, **fields)
    with refused("INVALID_ARGUMENT", "only the first"):
        daemon.rpc.Write(
            iter([pb.WriteRequest(name="x"), pb.WriteRequest(name="x", data=bytes(16))])
        )
    with refused("INVALID_ARGUMENT", "no request"):
        daemon.rpc.Write(iter([]))
    assert (x.tolist(), x.version, x.torn) == ([7] * 4, 0, False)


@pytest.mark.parametrize("ending", ["cancel", "rebind", "stop"])
def test_an_unfinished_write_holds_no_lock_and_changes_nothing(daemon, ending):
    x = daemon.store.create("x", 4 * MIB, fill=7)
    proceed = threading.Event()

    def requests():
        yield pb.WriteRequest(name="x", data=bytes(8 * MIB))
        proceed.wait(PATIENCE)
        yield pb.WriteRequest(data=bytes(8 * MIB))

    call = daemon.rpc.Write.future(requests())
    eventually(lambda: daemon.store.status().unnamed_bytes > 16 * MIB)
    with x.read(timeout=0):
        pass
    if ending == "cancel":
        call.cancel()
        eventually(lambda: daemon.store.status().unnamed_bytes == 0)
    elif ending == "stop":
        daemon.process.terminate()
        assert daemon.process.wait(PATIENCE) == 0
    else:
        daemon.store.put("x", [1.0], overwrite=True)
        proceed.set()
        with refused("ABORTED", "rebound"):
            call.result()
    proceed.set()
    assert (x.numpy().min(), x.version, x.torn) == (7, 0, False)


def test_a_write_that_the_store_cannot_collect_says_what_to_do(launch):
    daemon = launch("--memory-limit", "48MiB")
    daemon.store.create("x", (8, MIB))
    with refused("RESOURCE_EXHAUSTED", "write in slices"):
        daemon.write("x", np.ones((8, MIB), np.float32))
    assert daemon.write("x", np.ones(MIB, np.float32), slice=[pb.Slice(index=0)]) == 1


def test_a_stalled_reader_holds_no_writer_up_and_still_gets_one_version(daemon):
    values = np.arange(32 * MIB, dtype=np.int32)
    x = daemon.store.put("x", values)
    stream = daemon.rpc.Read(pb.ReadRequest(name="x"))
    first = next(stream)
    with x.write(timeout=PATIENCE):
        x.zero_()
    assert first.data + b"".join(chunk.data for chunk in stream) == values.tobytes()


def test_without_room_for_a_copy_a_stalled_reader_gives_way(launch):
    daemon = launch("--memory-limit", "132MiB")
    x = daemon.store.create("x", 32 * MIB)
    stream = daemon.rpc.Read(pb.ReadRequest(name="x"))
    next(stream)
    with x.write(timeout=PATIENCE), refused("ABORTED", "stopped reading"):
        list(stream)


def test_reads_and_ops_exclude_the_librarys(daemon):
    x = daemon.store.create("x", MIB, "int32")
    with ThreadPoolExecutor(3) as pool:
        adders = [
            pool.submit(lambda add=add: [add(1) for _ in range(200)])
            for add in (x.add_, lambda v: daemon.add("x", v))
        ]
        while not all(adder.done() for adder in adders):
            seen = daemon.read("x", "int32")
            assert seen.min() == seen.max()
    assert (set(x.numpy().tolist()), x.version) == ({400}, 400)


A, B = torch.tensor([[1.5, 2, 3], [4, 5, 0.25]]), torch.tensor([3, -1, 0.5])
MASK, INDEX = torch.tensor([True, False, True]), torch.tensor([2, 0, 1])
TWO = pb.Scalar(int_value=2)
OPS = {
    "FILL": ([scalar(3)], {}, lambda t: t.fill_(3)),
    "ZERO": ([], {}, torch.Tensor.zero_),
    "COPY": ([stored("b")], {}, lambda t: t.copy_(B)),
    "ADD": ([stored("a", pb.Slice(index=0))], {"alpha": TWO}, lambda t: t.add_(A[0], alpha=2)),
    "SUB": ([array(B.numpy())], {"alpha": TWO}, lambda t: t.sub_(B, alpha=2)),
    "MUL": ([scalar(0.5)], {}, lambda t: t.mul_(0.5)),
    "DIV": (
        [stored("b")],
        {"rounding": pb.ROUNDING_FLOOR},
        lambda t: t.div_(B, rounding_mode="floor"),
    ),
    "POW": ([scalar(2)], {}, lambda t: t.pow_(2)),
    "NEG": ([], {}, torch.Tensor.neg_),
    "ABS": ([], {}, torch.Tensor.abs_),
    "SQRT": ([], {}, torch.Tensor.sqrt_),
    "EXP": ([], {}, torch.Tensor.exp_),
    "LOG": ([], {}, torch.Tensor.log_),
    "RELU": ([], {}, torch.Tensor.relu_),
    "CLAMP": ([pb.Operand(), scalar(2)], {}, lambda t: t.clamp_(max=2)),
    "LERP": ([stored("b"), scalar(0.25)], {}, lambda t: t.lerp_(B, 0.25)),
    "ADDCMUL": ([stored("a"), stored("b")], {"alpha": TWO}, lambda t: t.addcmul_(A, B, value=2)),
    "ADDCDIV": ([stored("a"), stored("b")], {}, lambda t: t.addcdiv_(A, B)),
    "MASKED_FILL": ([array(MASK.numpy()), scalar(9)], {}, lambda t: t.masked_fill_(MASK, 9)),
    "INDEX_ADD": (
        [array(INDEX.numpy()), stored("a")],
        {"dim": 1, "alpha": TWO},
        lambda t: t.index_add_(1, INDEX, A, alpha=2),
    ),
    "INDEX_COPY": (
        [array(INDEX.numpy()), stored("a")],
        {"dim": -1},
        lambda t: t.index_copy_(1, INDEX, A),
    ),
}


def test_every_op_agrees_with_pytorch(daemon):
    assert {
        "OP_" + name for name in (*OPS, "UNSPECIFIED", "UNIFORM", "NORMAL", "CLEAR_TORN")
    } == set(pb.Op.keys())
    daemon.store.put("a", A)
    daemon.store.put("b", B)
    for name, (operands, fields, expected) in OPS.items():
        x = daemon.store.put("x", A - 2, overwrite=True)
        request = pb.ApplyRequest(name="x", op="OP_" + name, operands=operands, **fields)
        before = x.version
        assert daemon.rpc.Apply(request).version == x.version == before + 1
        torch.testing.assert_close(x.torch(), expected(A - 2), equal_nan=True, msg=name)


@pytest.mark.parametrize("name", ["uniform", "normal"])
def test_a_seed_gives_the_librarys_values(daemon, name):
    x = daemon.store.create("x", 100)
    daemon.rpc.Apply(
        pb.ApplyRequest(
            name="x", op="OP_" + name.upper(), operands=[scalar(1), scalar(3.0)], seed=5
        )
    )
    assert x.tolist() == getattr(daemon.store.create(None, 100), name + "_")(1, 3, seed=5).tolist()


def test_an_operand_that_overlaps_acts_as_a_copy(daemon):
    x = daemon.store.put("x", np.arange(100_000))
    daemon.rpc.Apply(
        pb.ApplyRequest(
            name="x",
            slice=[pb.Slice(start=1)],
            op=pb.OP_COPY,
            operands=[stored("x", pb.Slice(stop=-1))],
        )
    )
    assert x.tolist() == [0, *range(99_999)]


def test_a_bad_op_changes_nothing(daemon):
    x = daemon.store.create("x", 2, "int32", fill=7)
    short = pb.Operand(array=pb.Array(dtype=pb.D_TYPE_INT32, shape=[2], data=b"1"))
    for text, fields in [
        ("no op has the number 0", {}),
        ("takes 1 operand, not 0", {"op": pb.OP_ADD}),
        ("takes no alpha", {"op": pb.OP_MUL, "operands": [scalar(1)], "alpha": TWO}),
        ("operand 1 is empty", {"op": pb.OP_ADD, "operands": [pb.Operand()]}),
        ("has 1 bytes but int32 of shape [2] has 8", {"op": pb.OP_ADD, "operands": [short]}),
        ("broadcast", {"op": pb.OP_ADD, "operands": [array(np.int32([1, 2, 3]))]}),
        ("int32", {"op": pb.OP_ADD, "operands": [scalar(0.5)]}),
        ("zero", {"op": pb.OP_DIV, "operands": [scalar(0)], "rounding": pb.ROUNDING_TRUNC}),
        ("does not fit", {"op": pb.OP_ADD, "operands": [scalar(2**40)]}),
        ("does not fit", {"op": pb.OP_COPY, "operands": [scalar(2**40)]}),
        ("does not fit", {"op": pb.OP_COPY, "operands": [array(np.float32([1, np.nan]))]}),
        ("tensor or an array", {"op": pb.OP_MASKED_FILL, "operands": [scalar(1), scalar(1)]}),
    ]:
        with refused("INVALID_ARGUMENT", text):
            daemon.rpc.Apply(pb.ApplyRequest(name="x", **fields))
    with refused("ABORTED"):
        daemon.add("x", if_version=1)
    assert (x.tolist(), x.version) == ([7, 7], 0)
    assert daemon.add("x", if_version=0) == 1


def test_an_op_cannot_be_made_to_run_for_ever(daemon):
    one = np.ones(1, np.int8)
    daemon.store.publish("b", {"one": one, "vast": np.broadcast_to(one, (2**25, 2**25))})
    with refused("INVALID_ARGUMENT", "more elements than its storage"):
        daemon.rpc.Apply(pb.ApplyRequest(name="b:vast", op=pb.OP_ZERO))
    daemon.add("b:vast", slice=[pb.Slice(index=7), pb.Slice(stop=1)])
    assert daemon.read("b:one", "int8").tolist() == [2]


def test_torn_data_is_reported_until_it_is_mended(daemon):
    x = daemon.store.create("x", 2)
    clear = pb.ApplyRequest(name="x", op=pb.OP_CLEAR_TORN)
    zero = pb.ApplyRequest(name="x", op=pb.OP_ZERO)
    for mend in (
        lambda: daemon.write("x", np.float32([0, 0])),
        lambda: daemon.rpc.Apply(clear),
        lambda: daemon.rpc.Apply(zero),
    ):
        daemon.tear("x")
        for use in (
            lambda: daemon.read("x"),
            lambda: daemon.add("x"),
            lambda: daemon.write("x", np.float32([1]), slice=[pb.Slice(stop=1)]),
            lambda: daemon.rpc.Wait(pb.WaitRequest(name="x")),
            lambda: daemon.lock(read=["x"]),
        ):
            with refused("DATA_LOSS", "torn"):
                use()
        assert daemon.read("x", allow_torn=True).tolist() == [0, 0]
        mend()
        assert not x.torn
    assert daemon.rpc.Apply(clear).version == x.version == 3


def test_publish_is_atomic(daemon):
    tensors = {
        "w": np.arange(3 * MIB, dtype="f4"),
        "empty": np.zeros((0, 2), "i8"),
        "b": np.array(True),
    }
    members = [
        pb.Member(key=k, dtype=array(v).array.dtype, shape=v.shape) for k, v in tensors.items()
    ]
    data = b"".join(v.tobytes() for v in tensors.values())

    def publish(data, **fields):
        rest = [pb.PublishRequest(data=data[i : i + 999_999]) for i in range(0, len(data), 999_999)]
        first = pb.PublishRequest(name="m", members=members, metadata={"by": "grpc"}, **fields)
        return daemon.rpc.Publish(iter([first, *rest])).version

    version = publish(data, if_version=0, request_id=5)
    assert publish(data, if_version=0, request_id=5) == version
    for code, text, bad, fields in [
        ("INVALID_ARGUMENT", f"must have {len(data)}", data[:-1], {}),
        ("INVALID_ARGUMENT", "more than", data + b"\0", {}),
        ("ABORTED", "was expected", data, {"if_version": 0}),
    ]:
        with refused(code, text):
            publish(bad, **fields)
    bundle = daemon.store.bundle("m")
    assert (bundle.version, bundle.metadata, list(bundle)) == (
        version,
        {"by": "grpc"},
        list(tensors),
    )
    for key, values in tensors.items():
        np.testing.assert_array_equal(bundle[key].numpy(), values, strict=True)
    eventually(lambda: daemon.store.status().unnamed_bytes == 0)
