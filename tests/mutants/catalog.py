"""The bugs that run.py plants."""

from typing import NamedTuple


class Suite(NamedTuple):
    target: str
    tests: str


class Mutant(NamedTuple):
    title: str
    suite: Suite
    file: str
    old: str
    new: str


CUDA = Suite("cuda_tests", r"^Cuda\.simulated\.Sharing")
CHAOS = Suite("chaos", "^Chaos$")


def in_chaos(what, file, old, new):
    return Mutant(f"chaos: {what}", CHAOS, file, old, new)


def without_wait(what, file, statement, after="", new="{}"):
    return Mutant(f"CUDA: no wait {what}", CUDA, file, statement + after, new + after)


MUTANTS = [
    in_chaos(
        "a dead writer does not tear", "shm/lock/storage_lock.cc", "!= 0 ? kTorn : 0;", "!= 0 ? 0 : 0;"
    ),
    in_chaos(
        "a slow writer is taken for dead",
        "shm/lock/storage_lock.cc",
        " || segment_.liveness().is_alive(owner_of(word))) return;",
        ") return;",
    ),
    in_chaos(
        "writers ignore readers",
        "shm/lock/storage_lock.cc",
        "!has_readers(false) || drain_readers",
        "true || drain_readers",
    ),
    in_chaos(
        "a child prolongs its parent's session", "shm/liveness.cc", "MADV_DONTFORK", "MADV_NORMAL"
    ),
    in_chaos(
        "a dead receiver's message is dropped",
        "shm/channel/ring.cc",
        "state == SlotState::kHeld\n",
        "false\n",
    ),
    in_chaos("a dead sender keeps its slot", "shm/channel/ring.cc", "state != SlotState::kFilling && ", ""),
    # It needs a kill between a commit and its reply, which random ones often miss.
    Mutant(
        "crash points: a retry is applied again",
        Suite("client_tests", r"^CrashPoints\."),
        "server/catalog/catalog.cc",
        "if (request != 0) revisions_",
        "if (false) revisions_",
    ),
    in_chaos(
        "mapped memory is recycled",
        "server/memory/segment_table.cc",
        " || files_.is_in_use(record.header.id)",
        "",
    ),
    in_chaos(
        "recycled memory is not zeroed", "server/memory/segment_table.cc", "!warm || record.gpu", "true"
    ),
    in_chaos(
        "orphans stay after a restart", "server/memory/segment_table.cc", "!strays.contains(id))", "false)"
    ),
    in_chaos(
        "the fd socket leaks",
        "server/host/socket_server.cc",
        "clients_.erase(fd);",
        "dup(epoll_.get()), clients_.erase(fd);",
    ),
    without_wait(
        "for earlier work", "cuda/gpu.cc", "return cuda.wait_for(std::nullopt);", new="return;"
    ),
    without_wait("for new memory", "cuda/gpu.cc", "cuda.wait_for(stream);"),
    without_wait(
        "before unmapping", "cuda/memory.cc", "quiesce(cuda);", "\n        cuda->vmm_unmap"
    ),
    without_wait("before closing", "cuda/memory.cc", "quiesce(cuda);", "\n      (is_imported_"),
    without_wait(
        "for a buffer",
        "cuda/staging.cc",
        "cuda->wait_for_event(buffer.drained)",
        new="CUDA_SUCCESS",
    ),
    without_wait("for a download", "cuda/staging.cc", "cuda.wait_for(stream);"),
    without_wait("for an upload", "ops/transfer.cc", "target->finish();"),
    without_wait("before a transfer", "ops/transfer.cc", "side->begin();"),
    without_wait("before an op", "ops/call.cc", "accelerator->begin();"),
    without_wait("after an op", "ops/call.cc", "accelerator->finish();"),
    without_wait("after an index op", "ops/index.cc", "accelerator.finish();"),
    without_wait("before a lock", "client/tensor/gpu_data.cc", "gpu->begin();"),
    without_wait("at a release", "client/tensor/gpu_data.cc", "part.gpu->wait_for(stream_);"),
    without_wait(
        "at a commit", "client/store/store_impl.cc", "client::finish_writes(*allocated.segment);"
    ),
    without_wait(
        "for a reference", "client/store/references.cc", "client::finish_writes(*what.segment);"
    ),
]
