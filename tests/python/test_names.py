"""What becomes of handles when their name goes, and what get_or_publish accepts under a name."""

import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensord
from support import PATIENCE, Holder, eventually


@pytest.fixture(params=["small", "large", "member", "only member"])
def replace(request, store):
    """Gives the name a tensor of zeros, and returns it."""

    def replace():
        zeros = np.zeros(2**16 if request.param == "large" else 2)
        if "member" not in request.param:
            return store.put("x", zeros, overwrite=True)
        store.publish("x", ({"a": [0]} if request.param == "member" else {}) | {"w": zeros})
        return store.open("x:w")

    return replace


def test_a_replaced_tensor_can_only_be_read(store, replace):
    old, neighbour = replace().add_(1), store.create("neighbour", 1)
    with old.write():
        pass
    new, version = replace(), old.version
    for change in (
        lambda: old.add_(1),
        lambda: old[1:].zero_(),
        lambda: old.write().__enter__(),
        lambda: old.write(repair=True).__enter__(),
        lambda: tensord.lock(write=[neighbour, old]).__enter__(),
        lambda: tensord.handle(old.numpy()).add_(1),
        lambda: pickle.loads(pickle.dumps(old.reference())).add_(1),
        lambda: old.wait(0),
    ):
        with pytest.raises(tensord.Conflict, match="has been replaced"):
            change()
    assert (old.stale, old.torn, old.version, neighbour.version) == (True, False, version, 0)
    with old.read(timeout=0), neighbour.write(timeout=0):
        assert new.add_(old)[0].item() == old.clone()[1].item() == 1


def test_an_op_inside_an_earlier_guard_is_refused_too(replace):
    old = replace()
    with old.write():
        replace()
        with pytest.raises(tensord.Conflict):
            old.add_(1)
    assert (old[0].item(), old.torn) == (0, False)


def test_a_queued_writer_and_a_sleeper_are_told(replace):
    old = replace()
    with ThreadPoolExecutor() as pool, Holder(old.write):
        waiting = [pool.submit(old.add_, 1), pool.submit(old.wait, None, PATIENCE)]
        eventually(lambda: all(each.running() for each in waiting))
        replace()
        for each in waiting:
            assert isinstance(each.exception(PATIENCE), tensord.Conflict)


def test_waiting_tasks_are_told(replace):
    old = replace()

    async def write():
        async with old.write():
            pass

    async def main():
        waits = write(), write(), old.wait_async(), old.wait_async()
        waiting = asyncio.gather(*waits, return_exceptions=True)
        await asyncio.sleep(0)
        assert not waiting.done()
        replace()
        return await asyncio.wait_for(waiting, PATIENCE)

    with Holder(old.read):
        assert [type(error) for error in asyncio.run(main())] == [tensord.Conflict] * 4


def test_holders_of_a_deleted_name_go_on_sharing(store, replace):
    ours = replace()
    theirs = store.open(ours.name)
    store.delete("x")
    replace()
    ours.add_(1)
    assert (theirs.stale, theirs.wait(0, timeout=0), theirs[0].item()) == (True, 1, 1)


LAYOUT = {"a": ((2, 3), "float16"), "b": (4, "bool"), "c": ((), "int8")}


@pytest.mark.parametrize(
    ("layout", "text"),
    [
        (LAYOUT | {"a": ((3, 2), "float16")}, r"'a' is float16 \[2, 3\], not float16 \[3, 2\]"),
        (LAYOUT | {"b": (4, "uint8")}, "not uint8"),
        (LAYOUT | {"c": (1, "int8")}, "'c'"),
        (LAYOUT | {"d": (1, "int8")}, "lacks 'd'"),
        ({"a": LAYOUT["a"]}, "also has 'b'"),
    ],
)
def test_get_or_publish_refuses_another_layout(store, layout, text):
    version = store.get_or_publish("m", lambda _: None, LAYOUT).version
    with pytest.raises(tensord.AlreadyExists, match=text):
        store.get_or_publish("m", pytest.fail, layout)
    with pytest.raises(tensord.AlreadyExists, match="on cpu, not on cuda:0"):
        store.get_or_publish("m", pytest.fail, device="cuda:0")
    respelt = {"c": ([], np.int8), "b": ((np.int64(4),), bool), "a": ([2, 3], "half")}
    assert store.get_or_publish("m", pytest.fail, respelt, device="cpu").version == version


@pytest.mark.parametrize("layout", [None, {"w": (1, "int64")}])
def test_a_build_does_not_replace_what_was_published_meanwhile(store, layout):
    def build(*_):
        store.publish("m", {"w": [7]})
        return {"w": [0]}

    assert store.get_or_publish("m", build, layout)["w"].item() == 7
