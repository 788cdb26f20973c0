#include "shm/liveness.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <cstring>

#include "core/fail.h"
#include "os/file_lock.h"
#include "os/random.h"

namespace tensord::shm {
namespace {

// The file starts with a table of these, at session % kCards. They serve messages only, so one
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

// A count follows them.
constexpr std::uint64_t kRecoveriesOffset = kCards * sizeof(Card);

constexpr std::uint64_t kAboveSessions = std::uint64_t{1} << (64 - kOwnerShift);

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

Card card_for(SessionId session, const Principal& principal) {
  Card card{session, principal.pid, principal.uid, {}, {}};
  principal.program.copy(card.program.data(), card.program.size());
  principal.host.copy(card.host.data(), card.host.size());
  if (principal.host.empty()) card.host = own_card(session).host;
  return card;
}

template <std::size_t kSize>
std::string text_of(const std::array<char, kSize>& field) {
  return quote({field.data(), strnlen(field.data(), kSize)});
}

}  // namespace

std::unique_ptr<Anchor> Anchor::try_lock(int liveness_fd, std::uint64_t byte) {
  const Fd own = open_file(path_to(liveness_fd), O_RDWR);
  if (!try_lock_byte(own.get(), byte, Sharing::kExclusive)) return nullptr;
  Mapping mapping(own.get(), 0, page_bytes(), MapMode::kReadOnly);
  if (madvise(mapping.data(), mapping.size(), MADV_DONTFORK) != 0)
    fail_os("cannot keep a lock from children");
  return std::unique_ptr<Anchor>(new Anchor(std::move(mapping)));
}

Anchor::~Anchor() {
  if (generation_ != fork_generation()) mapping_.forget();
}

void Liveness::begin_session() {
  const std::lock_guard no_fork(fork_mutex());
  if (generation_.load() == fork_generation()) return;
  anchor_.reset();
  for (int attempt = 0; !anchor_; ++attempt) {
    if (attempt == 64) fail(ErrorCode::kUnavailable, "another process locks the liveness file");
    self_ = random_u64() >> kOwnerShift;
    if (self_ == 0 || (attempt < 8 && is_alive(read_card(file_.get(), self_).session))) continue;
    anchor_ = with_context("cannot begin a session",
                           [&] { return Anchor::try_lock(file_.get(), self_); });
  }
  const Card card = principal_ ? card_for(self_, *principal_) : own_card(self_);
  [[maybe_unused]] const auto written =
      pwrite(file_.get(), &card, sizeof card, static_cast<off_t>(card_offset(self_)));
  generation_.store(fork_generation(), std::memory_order_release);
}

std::unique_ptr<Anchor> Liveness::try_claim(std::uint64_t key) const {
  const std::lock_guard no_fork(fork_mutex());
  return Anchor::try_lock(file_.get(), kAboveSessions + key % kAboveSessions);
}

bool Liveness::is_alive(SessionId session) const noexcept {
  return session >> (64 - kOwnerShift) == 0 && is_byte_locked(file_.get(), session);
}

std::string Liveness::describe(SessionId session) const {
  const Card card = read_card(file_.get(), session);
  if (card.session != session) return "session " + format_hex(session);
  const Card own = own_card(session);
  const std::string details =
      str_cat(text_of(card.program), card.uid != own.uid ? str_cat(", uid ", card.uid) : "",
              card.host != own.host ? " on " + text_of(card.host) : "");
  return card.pid != 0 ? str_cat("pid ", card.pid, " (", details, ")") : details;
}

std::uint32_t Liveness::pid_of(SessionId session) const {
  const Card card = read_card(file_.get(), session);
  return card.session == session ? card.pid : 0;
}

std::size_t Liveness::count_sessions() const {
  return locked_bytes(file_.get(), 1, kAboveSessions).size();
}

// Not through a mapping, which a client could truncate under the daemon. Recoveries at the same
// instant may therefore count as one.
void Liveness::count_recovery() const noexcept {
  std::uint64_t count = 0;
  if (pread(file_.get(), &count, sizeof count, kRecoveriesOffset) < 0) return;
  ++count;
  [[maybe_unused]] const auto written =
      pwrite(file_.get(), &count, sizeof count, kRecoveriesOffset);
}

std::uint64_t Liveness::recoveries() const {
  std::uint64_t count = 0;
  read_at(file_.get(), writable_bytes_of(count), kRecoveriesOffset);
  return count;
}

}  // namespace tensord::shm
