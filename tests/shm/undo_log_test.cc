// The undo log on a segment that the test makes itself, with no daemon.
#include "shm/undo/undo_log.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <random>
#include <set>

#include "shm/undo/saver.h"
#include "tests/support/expect.h"
#include "tests/support/process.h"

namespace tensord::shm {
namespace {

using Bytes = std::vector<std::byte>;

// With random data, and a log that starts as random bytes too.
class AtomicSegment {
 public:
  AtomicSegment(std::uint64_t data_bytes, std::uint64_t undo_bytes)
      : segment_(file_for(make_header(1, 1, data_bytes, undo_bytes)).get(), SegmentKey{1},
                 MapMode::kReadWrite, nullptr) {
    scramble(segment_.data());
    scramble(segment_.log());
  }

  const Segment& segment() const { return segment_; }
  Bytes data() const { return {segment_.data().begin(), segment_.data().end()}; }

  std::uint64_t below(std::uint64_t bound) { return random_() % bound; }

  void scramble(std::span<std::byte> bytes) {
    for (std::byte& each : bytes) each = static_cast<std::byte>(random_());
  }

  // Saves and overwrites that range of the data.
  void write(std::uint64_t offset, std::int64_t size) {
    const Layout layout{DType::kUInt8, {size}, {1}, static_cast<std::int64_t>(offset)};
    Saver(segment_, {}).save({ops::view_of(segment_.data().data(), layout)});
    scramble(segment_.data().subspan(offset, size));
  }

 private:
  static Fd file_for(const Header& header) {
    Fd file(memfd_create("segment", MFD_CLOEXEC));
    test::require(ftruncate(file.get(), static_cast<off_t>(file_bytes(header))) == 0 &&
                  pwrite(file.get(), &header, sizeof header, 0) == sizeof header);
    return file;
  }

  std::mt19937_64 random_{1};  // NOLINT(cert-msc*,bugprone-random-generator-seed)
  Segment segment_;
};

TEST(UndoLog, ALimitedOneHoldsExactlyTheBlocksThatWereTouched) {
  constexpr std::uint64_t kRoom = 40;
  AtomicSegment atomic(64 << 10, kRoom * kBlockBytes);
  const UndoLog log(atomic.segment());
  for (int round = 0; round < 200; ++round) {
    const Bytes before = atomic.data();
    log.begin(1);
    std::set<std::uint64_t> touched;
    for (int write = 0; write < 30; ++write) {
      const std::uint64_t offset = 2000 + atomic.below(5000);
      const auto size = static_cast<std::int64_t>(1 + atomic.below(500));
      std::set<std::uint64_t> wanted = touched;
      for (std::int64_t i = 0; i < size; ++i) wanted.insert((offset + i) / kBlockBytes);
      if (wanted.size() > kRoom) {
        EXPECT_ERROR(kOutOfMemory, "undo_bytes", atomic.write(offset, size));
      } else {
        atomic.write(offset, size);
        touched = wanted;
      }
    }
    ASSERT_TRUE(log.roll_back());
    ASSERT_TRUE(atomic.data() == before);
  }
}

TEST(UndoLog, AFullOneNeverRunsOutOfRecords) {
  constexpr std::uint64_t kBlocks = 4096;
  AtomicSegment atomic(kBlocks * kBlockBytes, kMaxBytes);
  const UndoLog log(atomic.segment());
  for (const std::uint64_t step : {2, 3, 17, 2047}) {
    const Bytes before = atomic.data();
    log.begin(1);
    for (std::uint64_t i = 0; i < kBlocks; ++i) atomic.write(i * step % kBlocks * kBlockBytes, 1);
    atomic.write(0, kBlocks * kBlockBytes);
    EXPECT_TRUE(log.roll_back());
    EXPECT_TRUE(atomic.data() == before);
  }
}

TEST(UndoLog, ACommitCountsOnlyForItsOwnTransactionAndVersion) {
  const AtomicSegment atomic(1, 1);
  const UndoLog log(atomic.segment());
  log.begin(1);
  log.prepare_commit(5);
  EXPECT_TRUE(log.is_committed(5));
  EXPECT_FALSE(log.is_committed(4));
  log.begin(1);
  EXPECT_FALSE(log.is_committed(5));
}

TEST(UndoLog, DamageToAnyByteIsReportedOrHarmless) {
  AtomicSegment atomic(4096, 512);
  const UndoLog log(atomic.segment());
  const std::span<std::byte> bytes =
      atomic.segment().log().first(LogLayout(atomic.segment().header()).bytes());
  std::size_t reported = 0;
  for (std::size_t at = 0; at < bytes.size(); ++at) {
    const Bytes before = atomic.data();
    log.begin(1);
    atomic.write(3000, 100);
    atomic.write(64, 128);
    const Bytes written = atomic.data();
    bytes[at] ^= static_cast<std::byte>(1 + atomic.below(255));
    if (log.roll_back()) {
      ASSERT_TRUE(atomic.data() == before) << at;
      continue;
    }
    ++reported;
    const Bytes left = atomic.data();
    for (std::size_t i = 0; i < left.size(); ++i)
      ASSERT_TRUE(left[i] == before[i] || left[i] == written[i]) << at;
  }
  // The stamp, two records, the seal of the end, and five blocks.
  EXPECT_EQ(reported, 8 + 2 * sizeof(LogRecord) + 8 + 5 * kBlockBytes);
}

TEST(UndoLog, AWellSealedRecordIsStillNotAppliedOutOfBounds) {
  AtomicSegment atomic(4096, 128);
  const UndoLog log(atomic.segment());
  std::byte* const bytes = atomic.segment().log().data();
  auto* const records =
      reinterpret_cast<LogRecord*>(bytes + LogLayout(atomic.segment().header()).records_offset());
  for (const auto& [first, count] : {std::pair(63ULL, 2), {64, 1}, {0, 3}, {(1ULL << 57) - 1, 1}}) {
    log.begin(1);
    const std::uint64_t stamp = reinterpret_cast<LogHead*>(bytes)->stamp;
    records[0].blocks = first << LogRecord::kCountBits | count;
    records[0].seal = reserved_seal(stamp, 0, records[0].blocks);
    records[1].seal = end_seal(stamp, 1);
    EXPECT_FALSE(log.roll_back()) << first;
  }
}

TEST(UndoLog, AWriterDoesNotGoOnInOneThatWasWiped) {
  AtomicSegment atomic(4096, kMaxBytes);
  const UndoLog log(atomic.segment());
  log.begin(1);
  atomic.write(0, 1);
  std::ranges::fill(atomic.segment().log(), std::byte{0});
  EXPECT_ERROR(kUnavailable, "damaged", atomic.write(1000, 1));
  EXPECT_FALSE(log.roll_back());
}

}  // namespace
}  // namespace tensord::shm
