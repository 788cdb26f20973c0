"""A client that keeps gRPC's limit of 4 MiB for a message can read any bundle."""

import grpc
import pytest
import tensord_pb2 as pb
import xxhash
from harness import DIRECT, MIB, PATIENCE, refused
from tensord_pb2_grpc import TensorServiceStub

KEYS = [f"{i:0200}" for i in range(25_000)]
STATES = {
    "empty": ([], {}),
    "small": (KEYS[:2], {"": "", "a": "b"}),
    "many members": (KEYS, {"a": "b"}),
    "one value": (KEYS[:1], {"a": "", "text": "é€😀x" * (MIB + MIB // 2), "z": "last"}),
    "many items": ([], {str(i): "v" * (i % 100) for i in range(90_000)}),
    "keys that start alike": ([], {"€" * 2000 + str(i): str(i) for i in range(1000)}),
    "long keys": ([], {letter * (2 * MIB): letter * (2 * MIB) for letter in "ab"}),
}


def publish(daemon, keys, metadata):
    """Member i is the one byte i % 251. Returns those bytes."""
    members = [pb.Member(key=key, dtype=pb.D_TYPE_UINT8) for key in keys]
    data = bytes(i % 251 for i in range(len(keys)))
    request = pb.PublishRequest(name="m", members=members, metadata=metadata, data=data)
    daemon.rpc.Publish(iter([request]), timeout=PATIENCE)
    return data


def unlimited(daemon):
    options = [*DIRECT, ("grpc.max_receive_message_length", -1)]
    return TensorServiceStub(grpc.insecure_channel(f"unix:{daemon.socket}", options))


@pytest.mark.parametrize("state", STATES)
def test_the_pages_of_an_open_add_up_to_the_whole(daemon, state):
    keys, metadata = STATES[state]
    publish(daemon, keys, metadata)
    joined, request = pb.Entry(), pb.OpenRequest(name="m", paged=True)
    while True:
        page = daemon.rpc.Open(request)
        parts = page.entry.contents.metadata
        for key in parts:
            parts[key] = joined.contents.metadata.get(key, "") + parts[key]
        joined.MergeFrom(page.entry)
        if not page.next_page_token:
            break
        request.page_token = page.next_page_token
    assert [member.key for member in joined.contents.members] == keys
    assert dict(joined.contents.metadata) == metadata
    assert pb.OpenResponse(entry=joined) == unlimited(daemon).Open(pb.OpenRequest(name="m"))


@pytest.mark.parametrize("state", STATES)
def test_the_parts_of_a_manifest_add_up_to_the_whole(daemon, state):
    keys, metadata = STATES[state]
    data = publish(daemon, keys, metadata)
    responses = list(daemon.rpc.Export(pb.ExportRequest(name="m", split_manifest=True)))
    assert max(response.ByteSize() for response in responses) <= 2 * MIB
    joined = b"".join(response.manifest for response in responses)
    assert b"".join(response.data for response in responses) == data
    assert responses[-1].checksum == xxhash.xxh3_64_intdigest(joined + data)
    manifest = pb.Manifest.FromString(joined)
    assert [member.key for member in manifest.contents.members] == keys
    assert dict(manifest.contents.metadata) == metadata
    whole = next(unlimited(daemon).Export(pb.ExportRequest(name="m")))
    assert manifest == pb.Manifest.FromString(whole.manifest)


def test_pages_are_of_one_version(daemon):
    def page(token, name="m", **fields):
        return daemon.rpc.Open(pb.OpenRequest(name=name, paged=True, page_token=token, **fields))

    metadata = {"text": "é" * MIB}
    publish(daemon, KEYS[:1], metadata)
    token = page("").next_page_token
    version = token.split()[0]
    assert page(token, newer_than=int(version), wait_micros=10**9) == page(token)
    # In the last five: a member, a character's second byte, an offset and keys that are not there.
    ends = ["", " 2 0 0 ", " 1 1 0 text", f" 1 {3 * MIB} 0 text", " 1 0 9 text", " 1 0 0 z"]
    for bad in ["next", *(version + end for end in ends)]:
        with refused("INVALID_ARGUMENT", "page token"):
            page(bad)
    with refused("INVALID_ARGUMENT", "one page"):
        page(token, "m:" + KEYS[0])
    publish(daemon, KEYS[:1], metadata)
    with refused("ABORTED", "start again"):
        page(token)
    daemon.store.delete("m")
    with refused("NOT_FOUND"):
        page(token)


def test_a_member_is_found_by_its_key_in_each_version(daemon):
    for keys in (KEYS, KEYS[::-1]):
        data = publish(daemon, keys, {})
        for i in [*range(0, len(keys), 499), -1]:
            entry = daemon.rpc.Open(pb.OpenRequest(name="m:" + keys[i], paged=True)).entry
            assert (entry.kind, [m.key for m in entry.contents.members]) == (
                pb.KIND_TENSOR,
                [keys[i]],
            )
            assert daemon.read("m:" + keys[i], "uint8") == data[i]
        with refused("NOT_FOUND", 'no member "other"'):
            daemon.read("m:other")


def test_a_pull_joins_the_manifest(launch, daemon, token_file):
    source = launch("--listen", "127.0.0.1:0", "--token-file", token_file)
    metadata = STATES["one value"][1]
    data = publish(source, KEYS, metadata)
    daemon.ctl("pull", "m", "--from", source.address, "--token-file", token_file)
    copy = daemon.store.bundle("m")
    assert (list(copy), copy.metadata) == (KEYS, metadata)
    assert bytes(member.item() for member in copy.values()) == data
