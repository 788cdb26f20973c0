"""What the daemon keeps for references that nobody has claimed, and how it shows that."""

import json
import pickle

import pytest
import tensord
import tensord_pb2 as pb
from harness import MIB, refused


def holders(daemon):
    rows = json.loads(daemon.ctl("--json", "holders").stdout)
    return [row for row in rows if row["by"] == "references"]


def test_a_restart_keeps_pins_and_knows_their_senders(launch):
    daemon = launch("--memory-limit", "48MiB")
    ours = pickle.dumps(daemon.store.create("w", MIB, fill=1).reference())
    daemon.store.delete("w")
    send = "[store.create(None, 2**22).reference().__reduce__() for _ in range(2)]"
    with daemon.holder(f"{send} and store") as sender:
        daemon.kill()
        daemon.start()
        with pytest.raises(tensord.OutOfMemory):
            daemon.store.create(None, 4 * MIB)
        theirs, mine = holders(daemon)
        assert (theirs["name"], theirs["nbytes"], theirs["references"]) == (None, 32 * MIB, 2)
        assert theirs["holder"].startswith(f"pid {sender.pid} ")
        assert (mine["name"], mine["gone"], theirs["gone"]) == ("w", False, False)
    assert holders(daemon)[0] == theirs | {"gone": True}
    assert f"pid {sender.pid} " in daemon.ctl("top").stdout

    daemon.store.create(None, 4 * MIB)
    assert [row["nbytes"] for row in holders(daemon)] == [16 * MIB, 4 * MIB]
    assert "to make room" in daemon.log
    assert pickle.loads(ours)[0].item() == 1


def test_a_pin_without_a_sender_is_never_given_up(launch):
    daemon = launch("--memory-limit", "48MiB")
    entry = daemon.rpc.Create(pb.CreateRequest(name="w", shape=[8 * MIB])).entry
    pin = {"pin_id": 1, "segment": entry.segment, "lifetime_micros": 2**63}
    with refused("INVALID_ARGUMENT", "session"):
        daemon.rpc.Pin(pb.PinRequest(**pin, sender=pb.Sender(is_needed_to_claim=True)))
    daemon.rpc.Pin(pb.PinRequest(**pin))
    daemon.store.delete("w")
    with pytest.raises(tensord.OutOfMemory):
        daemon.store.create(None, 8 * MIB)
    assert [(row["holder"], row["gone"]) for row in holders(daemon)] == [(None, False)]
    daemon.rpc.Unpin(pb.UnpinRequest(pin_id=1))
    assert holders(daemon) == []
