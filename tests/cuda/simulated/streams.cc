// The simulated driver's streams, events and copies.
#include <algorithm>
#include <cstring>

#include "tests/cuda/simulated/simulator.h"

// NOLINTBEGIN(readability-identifier-naming): the driver's names
struct CUstream_st {
  struct Work {
    std::vector<CUdeviceptr> touched;
    std::function<void()> run;
  };

  CUcontext context;
  std::deque<Work> pending{};
  std::uint64_t finished = 0;
  bool is_capturing = false;
};

struct CUevent_st {
  CUstream stream = nullptr;
  std::uint64_t position = 0;
};
// NOLINTEND(readability-identifier-naming)

namespace tensord::simulated {
namespace {

auto& events = *new std::deque<CUevent_st>;

// With the default one, which exists from its first use.
std::vector<CUstream>& streams_of(CUctx_st& context) {
  if (context.streams.empty()) context.streams.push_back(new CUstream_st{&context});
  return context.streams;
}

CUstream_st& stream_of(CUstream handle) {
  const bool is_default = handle == nullptr || handle == CU_STREAM_LEGACY;
  return is_default ? *streams_of(current_context()).front() : *handle;
}

void run_until(CUstream_st& stream, std::uint64_t position) {
  while (stream.finished < position && !stream.pending.empty()) {
    const CUstream_st::Work work = std::move(stream.pending.front());
    stream.pending.pop_front();
    ++stream.finished;
    work.run();
  }
}

}  // namespace

void enqueue(CUstream handle, std::vector<CUdeviceptr> touched, std::function<void()> work) {
  CUstream_st& stream = stream_of(handle);
  if (stream.context != &current_context()) violation("the stream belongs to another context");
  if (!stream.is_capturing) stream.pending.push_back({std::move(touched), std::move(work)});
}

bool has_pending_work(CUdeviceptr start, std::size_t size) {
  for (CUstream stream : current_context().streams) {
    for (const CUstream_st::Work& work : stream->pending) {
      if (std::any_of(work.touched.begin(), work.touched.end(),
                      [&](CUdeviceptr at) { return at - start < size; }))
        return true;
    }
  }
  return false;
}

}  // namespace tensord::simulated

using namespace tensord::simulated;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
CUresult cuStreamCreate(CUstream* stream, unsigned /*flags*/) {
  *stream = streams_of(current_context()).emplace_back(new CUstream_st{&current_context()});
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  *context = stream_of(stream).context;
  return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) {
  return stream_of(stream).pending.empty() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamSynchronize(CUstream stream) {
  if (stream_of(stream).is_capturing) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  run_until(stream_of(stream), UINT64_MAX);
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  for (CUstream stream : current_context().streams) {
    if (const CUresult result = cuStreamSynchronize(stream); result != CUDA_SUCCESS) return result;
  }
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode /*mode*/) {
  stream_of(stream).is_capturing = true;
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* /*graph*/) {
  stream_of(stream).is_capturing = false;
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  *status = stream_of(stream).is_capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                           : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  *event = &events.emplace_back();
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream handle) {
  CUstream_st& stream = stream_of(handle);
  *event = {&stream, stream.finished + stream.pending.size()};
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  return event->stream == nullptr || event->stream->finished >= event->position
             ? CUDA_SUCCESS
             : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
  if (event->stream != nullptr) run_until(*event->stream, event->position);
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, std::size_t count, CUstream stream) {
  enqueue(stream, {to}, [=] { std::memset(resolve(to, count), value, count); });
  return CUDA_SUCCESS;
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, std::size_t count, CUstream stream) {
  enqueue(stream, {to},
          [=] { std::fill_n(reinterpret_cast<unsigned*>(resolve(to, 4 * count)), count, value); });
  return CUDA_SUCCESS;
}

// Pinned memory is read when the copy runs. Any other is staged before the call returns.
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, std::size_t size, CUstream stream) {
  const std::string staged(static_cast<const char*>(from), is_pinned(from) ? 0 : size);
  enqueue(stream, {to},
          [=] { std::memcpy(resolve(to, size), staged.empty() ? from : staged.data(), size); });
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, std::size_t size, CUstream stream) {
  enqueue(stream, {from}, [=] { std::memcpy(to, resolve(from, size), size); });
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream stream) {
  if (to < from + size && from < to + size) violation("the ranges of a copy overlap");
  enqueue(stream, {to, from}, [=] { std::memcpy(resolve(to, size), resolve(from, size), size); });
  return CUDA_SUCCESS;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
