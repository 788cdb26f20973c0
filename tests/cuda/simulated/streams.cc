// The simulated driver's streams, captures, events and copies.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <thread>
#include <utility>

#include "tests/cuda/simulated/simulator.h"

// NOLINTBEGIN(readability-identifier-naming): the driver's names
struct CUstream_st {
  struct Work {
    std::vector<CUdeviceptr> touched;
    std::function<void()> run;
    std::function<bool()> is_ready = nullptr;
  };

  CUcontext context;
  bool is_blocking = false;  // The default stream encompasses it.
  std::deque<Work> pending{};
  std::uint64_t finished = 0;
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  CUstreamCaptureMode capture_mode{};
  std::thread::id capturer{};
};

struct CUevent_st {
  struct End {
    CUstream stream;
    std::uint64_t position;
  };

  std::vector<End> ends;
  bool was_queried = false;
  CUstream captured_in = nullptr;
};
// NOLINTEND(readability-identifier-naming)

namespace tensord::simulated {
namespace {

auto& all_streams = *new std::deque<CUstream_st>;
int running_ordinal = -1;
thread_local constinit CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
thread_local constinit std::array<CUstream, 2> thread_streams{};  // By ordinal.

// With the default one, which exists from its first use.
std::vector<CUstream>& streams_of(CUctx_st& context) {
  if (context.streams.empty())
    context.streams.push_back(&all_streams.emplace_back(CUstream_st{&context}));
  return context.streams;
}

CUstream add_stream(bool is_blocking) {
  CUctx_st& context = current_context();
  return streams_of(context).emplace_back(
      &all_streams.emplace_back(CUstream_st{&context, is_blocking}));
}

bool is_default(CUstream handle) { return handle == nullptr || handle == CU_STREAM_LEGACY; }

CUstream_st& stream_of(CUstream handle) {
  if (handle != CU_STREAM_PER_THREAD)
    return is_default(handle) ? *streams_of(current_context()).front() : *handle;
  CUstream& own = thread_streams.at(static_cast<std::size_t>(current_context().ordinal));
  return own != nullptr ? *own : *(own = add_stream(true));
}

bool is_captured(CUstream stream) { return stream->capture != CU_STREAM_CAPTURE_STATUS_NONE; }

// Ruins the captures of the context's streams that are so, and returns whether there are any.
bool ruin(CUctx_st& context, const std::function<bool(CUstream)>& is_affected) {
  bool has_ruined = false;
  for (CUstream stream : context.streams) {
    if (!is_captured(stream) || !is_affected(stream)) continue;
    stream->capture = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
    has_ruined = true;
  }
  return has_ruined;
}

// For a call that asks how far a stream has got.
CUresult conflict(CUstream handle) {
  CUstream_st& asked = stream_of(handle);
  const auto is_encompassed = [&](CUstream each) {
    return each == &asked || (is_default(handle) && each->is_blocking);
  };
  if (!ruin(*asked.context, is_encompassed)) return CUDA_SUCCESS;
  return is_default(handle) ? CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
                            : CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

CUevent_st end_of(const std::vector<CUstream>& streams) {
  CUevent_st event;
  for (CUstream stream : streams)
    event.ends.push_back({stream, stream->finished + stream->pending.size()});
  return event;
}

// Returns whether it has got there.
bool run_until(CUstream_st& stream, std::uint64_t position) {
  while (stream.finished < position) {
    if (stream.pending.front().is_ready && !stream.pending.front().is_ready()) return false;
    const CUstream_st::Work work = std::move(stream.pending.front());
    stream.pending.pop_front();
    ++stream.finished;
    running_ordinal = stream.context->ordinal;
    try {
      if (stream.context->sticky_error == CUDA_SUCCESS) work.run();
    } catch (const IllegalAddress&) {
      stream.context->sticky_error = CUDA_ERROR_ILLEGAL_ADDRESS;
    }
  }
  return true;
}

CUresult advance(const CUevent_st& event) {
  CUresult result = CUDA_SUCCESS;
  for (const auto& [stream, position] : event.ends) {
    if (!run_until(*stream, position)) result = CUDA_ERROR_NOT_READY;
    if (stream->context->sticky_error != CUDA_SUCCESS) return stream->context->sticky_error;
  }
  return result;
}

CUresult await(const CUevent_st& event) {
  CUresult result = CUDA_SUCCESS;
  while ((result = advance(event)) == CUDA_ERROR_NOT_READY) pause();
  return result;
}

}  // namespace

int running_gpu() { return running_ordinal; }

void enqueue(CUstream handle, std::vector<CUdeviceptr> touched, std::function<void()> work) {
  CUstream_st& stream = stream_of(handle);
  if (stream.context != &current_context()) violation("the stream belongs to another context");
  if (!is_captured(&stream)) stream.pending.push_back({std::move(touched), std::move(work)});
}

bool has_pending_work(CUdeviceptr start, std::size_t size) {
  for (const CUstream_st& stream : all_streams) {
    for (const CUstream_st::Work& work : stream.pending) {
      if (std::any_of(work.touched.begin(), work.touched.end(),
                      [&](CUdeviceptr at) { return at - start < size; }))
        return true;
    }
  }
  return false;
}

void drain() { await(end_of(current_context().streams)); }

bool ruins_captures() {
  if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return false;
  return ruin(current_context(), [](CUstream stream) {
    return stream->capturer == std::this_thread::get_id()
               ? stream->capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED
               : stream->capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                     thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
  });
}

CUresult record_context_event(CUcontext context, CUevent event) {
  if (ruin(*context, is_captured)) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  *event = end_of(context->streams);
  return CUDA_SUCCESS;
}

}  // namespace tensord::simulated

using namespace tensord::simulated;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  *stream = add_stream((flags & CU_STREAM_NON_BLOCKING) == 0);
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  *context = stream_of(stream).context;
  return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) {
  if (const CUresult result = conflict(stream); result != CUDA_SUCCESS) return result;
  return stream_of(stream).pending.empty() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamSynchronize(CUstream stream) {
  const CUresult result = conflict(stream);
  return result != CUDA_SUCCESS ? result : await(end_of({&stream_of(stream)}));
}

CUresult cuCtxSynchronize() {
  CUevent_st end;
  const CUresult result = record_context_event(&current_context(), &end);
  return result != CUDA_SUCCESS ? result : await(end);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  CUstream_st& stream = stream_of(handle);
  stream.capture = CU_STREAM_CAPTURE_STATUS_ACTIVE;
  stream.capture_mode = mode;
  stream.capturer = std::this_thread::get_id();
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* /*graph*/) {
  const auto status = std::exchange(stream_of(stream).capture, CU_STREAM_CAPTURE_STATUS_NONE);
  return status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? CUDA_SUCCESS
                                                   : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  const auto holds_up_default = [](CUstream each) {
    return each->is_blocking && is_captured(each);
  };
  if (is_default(stream) && std::ranges::any_of(current_context().streams, holds_up_default))
    return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  *status = stream_of(stream).capture;
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  *event = new CUevent_st;
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  delete event;
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream handle) {
  CUstream_st& stream = stream_of(handle);
  *event = end_of({&stream});
  if (is_captured(&stream)) event->captured_in = &stream;
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  if (event->captured_in != nullptr) return conflict(event->captured_in), CUDA_ERROR_CAPTURED_EVENT;
  const bool is_reached = std::ranges::all_of(
      event->ends, [](const CUevent_st::End& end) { return end.stream->finished >= end.position; });
  return is_reached || std::exchange(event->was_queried, true) ? advance(*event)
                                                               : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) { return await(CUevent_st(*event)); }

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
  enqueue(stream, {}, [=] { function(argument); });
  return CUDA_SUCCESS;
}

// Only for a word of pinned memory, and CU_STREAM_WAIT_VALUE_EQ.
CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address, cuuint32_t value,
                             unsigned /*flags*/) {
  auto* const word = reinterpret_cast<cuuint32_t*>(address);  // NOLINT(performance-no-int-to-ptr)
  stream_of(stream).pending.push_back({{}, [] {}, [=] { return std::atomic_ref(*word) == value; }});
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, std::size_t count, CUstream stream) {
  if (is_read_only(to)) return CUDA_ERROR_INVALID_VALUE;
  enqueue(stream, {to}, [=] { std::memset(resolve(to, count, kWrite), value, count); });
  return CUDA_SUCCESS;
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, std::size_t count, CUstream stream) {
  if (is_read_only(to)) return CUDA_ERROR_INVALID_VALUE;
  enqueue(stream, {to}, [=] {
    std::fill_n(reinterpret_cast<unsigned*>(resolve(to, 4 * count, kWrite)), count, value);
  });
  return CUDA_SUCCESS;
}

// Pinned memory is read when the copy runs. Any other is staged before the call returns.
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, std::size_t size, CUstream stream) {
  if (!may_copy(from, size, kRead)) return CUDA_ERROR_INVALID_VALUE;
  const std::string staged(static_cast<const char*>(from), is_pinned(from) ? 0 : size);
  enqueue(stream, {to, staged.empty() ? reinterpret_cast<CUdeviceptr>(from) : to}, [=] {
    std::memcpy(resolve(to, size, kWrite), staged.empty() ? from : staged.data(), size);
  });
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, std::size_t size, CUstream stream) {
  if (!may_copy(to, size, kWrite)) return CUDA_ERROR_INVALID_VALUE;
  enqueue(stream, {from, reinterpret_cast<CUdeviceptr>(to)},
          [=] { std::memcpy(to, resolve(from, size, kRead), size); });
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream stream) {
  if (to < from + size && from < to + size) violation("the ranges of a copy overlap");
  enqueue(stream, {to, from},
          [=] { std::memcpy(resolve(to, size, kWrite), resolve(from, size, kRead), size); });
  return CUDA_SUCCESS;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
