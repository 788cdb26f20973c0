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


def without_wait(what, file, statement, after="", new="{}"):
    return Mutant(f"CUDA: no wait {what}", CUDA, file, statement + after, new + after)


MUTANTS = [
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
    without_wait("before a lock", "client/gpu_data.cc", "gpu->begin();"),
    without_wait("at a release", "client/gpu_data.cc", "part.gpu->wait_for(stream_);"),
    without_wait(
        "at a commit", "client/store_impl.cc", "client::finish_writes(*allocated.segment);"
    ),
    without_wait(
        "for a reference", "client/references.cc", "client::finish_writes(*what.segment);"
    ),
]
