#include "client/tensor/gpu_data.h"

#include <algorithm>

#include "core/fail.h"
#include "cuda/background.h"
#include "shm/lock/guard_state.h"

namespace tensord {

client::GpuData::GpuData(const cuda::Gpu& gpu, std::unique_ptr<cuda::Memory> imported,
                         int segment_fd)
    : ExternalData{imported->bytes(), imported->buffer().grace},
      gpu(gpu),
      import_(std::make_shared<Import>(
          Import{Mapping(segment_fd, 0, page_bytes(), MapMode::kReadOnly), std::move(imported)})) {}

client::GpuData::~GpuData() { gpu.discard(std::move(import_)); }

void client::finish_writes(const shm::Segment& segment) {
  if (const cuda::Gpu* const gpu = gpu_of(segment)) gpu->wait(Deadline(kForever));
}

namespace internal {

std::vector<const cuda::Gpu*> wait_for_gpus(std::span<const shm::LockRequest> requests,
                                            const Deadline& deadline) {
  std::vector<const cuda::Gpu*> gpus;
  for (const shm::LockRequest& request : requests) {
    const cuda::Gpu* const gpu = client::gpu_of(*request.target->segment);
    if (gpu == nullptr || std::find(gpus.begin(), gpus.end(), gpu) != gpus.end()) continue;
    gpu->wait(deadline);
    gpus.push_back(gpu);
  }
  return gpus;
}

GuardedWork::GuardedWork(std::span<const shm::LockRequest> requests, Timeout& timeout) {
  const Deadline deadline(timeout);
  const Deadline brief(cuda::kLeastWait);
  with_context([&] { return "cannot lock " + requests.front().target->label(); },
               [&] {
                 gpus_ = wait_for_gpus(requests, deadline);
                 // The work may have ended just as an interruption came, which would then tear for
                 // nothing.
                 if (brief.expired() && is_interrupted())
                   fail(ErrorCode::kTimeout, "the wait for the GPU was interrupted");
               });
  if (!deadline.is_never()) timeout = deadline.remaining();
}

bool GuardedWork::try_wait() noexcept {
  if (cuda::is_per_thread(stream_) && std::this_thread::get_id() != thread_) stream_.reset();
  for (; !gpus_.empty(); gpus_.pop_back(), backlog_.reset()) {
    try {
      if (!backlog_) backlog_ = gpus_.back()->backlog(stream_);
      const cuda::Progress progress = backlog_->wait(Deadline(kForever));
      if (progress == cuda::Progress::kCapturing) backlog_.reset();
      if (progress != cuda::Progress::kFinished) return false;
    } catch (const std::exception&) {
      has_failed_ = true;
    }
  }
  return true;
}

void GuardedWork::close(std::unique_ptr<GuardedWork> work, std::shared_ptr<shm::GuardState> guard,
                        shm::Ending ending) noexcept {
  const bool is_held = guard->is_open();  // Not so in a forked child.
  if (!is_held || work->try_wait())
    return shm::close_guard(std::move(guard),
                            work->has_failed_ ? shm::Ending::kInterrupted : ending);
  guard->bar_entry();
  const auto close_later = [work = std::shared_ptr(std::move(work)), guard, ending] {
    while (!work->try_wait()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    shm::close_guard(std::shared_ptr(guard),
                     work->has_failed_ ? shm::Ending::kInterrupted : ending);
  };
  if (!cuda::run_in_background(close_later))
    shm::close_guard(std::move(guard), shm::Ending::kInterrupted);
}

}  // namespace internal
}  // namespace tensord
