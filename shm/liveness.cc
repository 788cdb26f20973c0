#include "shm/liveness.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <cstring>

#include "core/fail.h"
#include "core/random.h"
#include "shm/file_lock.h"

namespace tensord::shm {
namespace {

// The file's contents are a table of these, at session % kCards. They serve messages only, so one
// that is missing or overwritten costs a name and nothing else.
struct Card {
  SessionId session = 0;
  std::uint32_t pid = 0;
  std::uint32_t uid = 0;
  std::array<char, 16> program{};
  std::array<char, 32> host{};
};
static_assert(sizeof(Card) == 64);
constexpr std::uint64_t kCards = 4096;

std::uint64_t card_offset(SessionId session) { return session % kCards * sizeof(Card); }

Card read_card(int fd, SessionId session) {
  Card card;
  read_at(fd, writable_bytes_of(card), card_offset(session));
  return card;
}

Card own_card(SessionId session) {
  Card card{session, static_cast<std::uint32_t>(getpid()), geteuid(), {}, {}};
  prctl(PR_GET_NAME, card.program.data());
  gethostname(card.host.data(), card.host.size());
  return card;
}

template <std::size_t kSize>
std::string text_of(const std::array<char, kSize>& field) {
  return quote({field.data(), strnlen(field.data(), kSize)});
}

}  // namespace

Liveness::~Liveness() {
  if (generation_.load() != fork_generation()) anchor_.forget();
}

void Liveness::begin_session() {
  // A child forked between open() and close() would keep this session alive after our death.
  const std::lock_guard no_fork(fork_mutex());
  if (generation_.load() == fork_generation()) return;
  anchor_.forget();

  const Fd own = with_context("cannot begin a session", [&] {
    return open_file(str_cat("/proc/self/fd/", file_.get()), O_RDWR);
  });
  SessionId session = 0;
  for (int attempt = 0;; ++attempt) {
    session = random_u64() >> kOwnerShift;
    const bool card_in_use = attempt < 8 && is_alive(read_card(file_.get(), session).session);
    if (session != 0 && !card_in_use && try_lock_byte(own.get(), session, Sharing::kExclusive))
      break;
    if (attempt == 64) fail(ErrorCode::kUnavailable, "another process locks the liveness file");
  }
  Mapping anchor(own.get(), 0, page_bytes(), Access::kReadOnly);
  if (madvise(anchor.data(), anchor.size(), MADV_DONTFORK) != 0) fail_os("cannot begin a session");

  const Card card = own_card(session);
  [[maybe_unused]] const auto written =
      pwrite(own.get(), &card, sizeof card, static_cast<off_t>(card_offset(session)));

  anchor_ = std::move(anchor);
  self_ = session;
  generation_.store(fork_generation(), std::memory_order_release);
}

bool Liveness::is_alive(SessionId session) const noexcept {
  return session >> (64 - kOwnerShift) == 0 && is_byte_locked(file_.get(), session);
}

std::string Liveness::describe(SessionId session) const {
  const Card card = read_card(file_.get(), session);
  if (card.session != session) return "session " + format_hex(session);
  const Card own = own_card(session);
  return str_cat("pid ", card.pid, " (", text_of(card.program),
                 card.uid != own.uid ? str_cat(", uid ", card.uid) : "",
                 card.host != own.host ? " on " + text_of(card.host) : "", ")");
}

}  // namespace tensord::shm
