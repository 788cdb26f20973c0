// What one release stores, every later one must read. If a change fails a test here, it needs a new
// format version and a migration, not a new expectation.
#include <fcntl.h>

#include "server/catalog/catalog.h"
#include "server/catalog/catalog_reader.h"
#include "server/memory/slab.h"
#include "shm/channel/ring_format.h"
#include "shm/segment.h"
#include "shm/table/table_format.h"
#include "shm/undo/undo_log.h"
#include "tests/support/expect.h"
#include "tests/support/process.h"

namespace tensord {
namespace {

using server::Catalog;

TEST(SegmentFormat, Version1IsPinned) {
  using shm::Header, shm::LockCell, shm::ReaderRecord;
  using Offsets = std::vector<std::size_t>;
  EXPECT_EQ(shm::make_header(1, 1, 1).format_version, 1);
  EXPECT_STREQ(shm::kMagic.data(), "tensord");
  EXPECT_EQ((Offsets{offsetof(Header, format_version), offsetof(Header, lock_count),
                     offsetof(Header, id), offsetof(Header, data_offset),
                     offsetof(Header, data_bytes), offsetof(Header, retired), sizeof(Header)}),
            (Offsets{8, 12, 16, 24, 32, 40, 64}));
  EXPECT_EQ((Offsets{offsetof(Header, reinstated_as), shm::short_version(0x1'0000'0004)}),
            (Offsets{52, 6}));
  EXPECT_EQ((Offsets{offsetof(LockCell, version), offsetof(LockCell, reader_groups),
                     offsetof(LockCell, signal), offsetof(LockCell, seat),
                     offsetof(LockCell, arrivals), offsetof(LockCell, since), sizeof(LockCell)}),
            (Offsets{8, 16, 24, 28, 32, 36, 64}));
  EXPECT_EQ((Offsets{offsetof(LockCell, retired), offsetof(LockCell, heartbeat),
                     offsetof(LockCell, scattered_readers), offsetof(LockCell, reported),
                     offsetof(LockCell, is_blank), offsetof(LockCell, redeliveries)}),
            (Offsets{40, 44, 48, 56, 60, 62}));
  EXPECT_EQ((Offsets{shm::kMended, shm::ReadRange::kScattered}), (Offsets{4, 0x3FFFFF}));
  EXPECT_EQ((Offsets{offsetof(ReaderRecord, range), sizeof(ReaderRecord), shm::kRecordsPerGroup,
                     shm::kReadersOffset, shm::kLocksOffset}),
            (Offsets{8, 16, 16, 64, 16448}));
  EXPECT_EQ((Offsets{shm::kOwnerShift, shm::kWriting, shm::kTorn, shm::kInUseByte}),
            (Offsets{4, 1, 2, 0}));
  EXPECT_EQ((shm::ReadRange{1, 2, 3}.pack()), 0x000003'00002'00001);
  EXPECT_EQ((shm::ReadRange{1, shm::ReadRange::kScattered, 3}.pack()), 0x000003'FFFFF'00001);
}

TEST(SegmentFormat, ARangeOfAnyBundleSurvivesPacking) {
  constexpr std::array<std::uint32_t, 6> kEdges = {
      1, 0xFFFFE, 0xFFFFF, 0x100000, kMaxMembers, shm::ReadRange::kScattered};
  for (const std::uint32_t first : kEdges) {
    for (const std::uint32_t count : kEdges) {
      const auto range = shm::ReadRange::unpack(shm::ReadRange{first, count, 7}.pack());
      EXPECT_EQ(std::pair(range.first, range.count), std::pair(first, count));
    }
  }
}

TEST(SegmentFormat, ASparseSlabIsPinned) {
  using shm::HoldMarks;
  using Numbers = std::vector<std::uint64_t>;
  EXPECT_EQ((Numbers{offsetof(shm::Header, is_sparse), offsetof(HoldMarks, freed),
                     offsetof(HoldMarks, exposed), offsetof(HoldMarks, taken), shm::row_offset(0),
                     shm::row_offset(1), offsetof(shm::HoldRow, held), sizeof(shm::HoldTable)}),
            (Numbers{44, 8, 520, 1032, 1544, 2064, 8, 534024}));
  EXPECT_EQ((Numbers{shm::kHoldsAllByte, shm::numbered_byte(shm::kRowBytes, 1), shm::kSparseLocks,
                     server::kSparseDataBytes}),
            (Numbers{2, 0x3'0000'0002, 4096, 32 << 20}));
}

TEST(SegmentFormat, AChannelOfVersion1IsPinned) {
  using shm::RingHeader, shm::SlotState;
  using Numbers = std::vector<std::size_t>;
  EXPECT_EQ((Numbers{offsetof(RingHeader, closed), offsetof(RingHeader, for_receivers),
                     offsetof(RingHeader, for_senders), offsetof(RingHeader, next_sequence),
                     offsetof(RingHeader, dropped), sizeof(RingHeader)}),
            (Numbers{0, 4, 8, 64, 72, 128}));
  EXPECT_EQ(
      (std::vector{SlotState::kFree, SlotState::kFilling, SlotState::kReady, SlotState::kHeld}),
      (std::vector{SlotState{0}, SlotState{1}, SlotState{2}, SlotState{3}}));
  EXPECT_EQ(shm::kRedelivered, 4);
  const Contents channel = shm::plan_channel(
      {{"a", {}, {DType::kInt8, {65}, {}}}, {"b", {}, {DType::kInt64, {}, {}}}}, {.slots = 9});
  EXPECT_EQ(shm::field_storage(channel, 0, 0), (Storage{0, 512, 65}));
  EXPECT_EQ(shm::field_storage(channel, 2, 1), (Storage{5, 512 + 2 * 192 + 128, 8}));
  EXPECT_EQ(shm::channel_bytes(channel), 512 + 9 * 192);
}

TEST(SegmentFormat, ABroadcastChannelIsPinned) {
  using Numbers = std::vector<std::uint64_t>;
  EXPECT_EQ((Numbers{shm::kBroadcastFormat, shm::kCommitting, shm::kListening, shm::kMaxSubscribers,
                     offsetof(shm::SlotReaders, reading), sizeof(shm::SlotReaders)}),
            (Numbers{5, 8, 1, 64, 8, 16}));
  const Contents channel =
      shm::plan_channel({{"a", {}, {DType::kInt8, {65}, {}}}}, {.slots = 9, .is_broadcast = true});
  EXPECT_EQ(shm::field_storage(channel, 0, 0), (Storage{0, 512 + 512 + 192, 65}));
}

TEST(SegmentFormat, AFreeFormChannelIsPinned) {
  const Contents channel = shm::plan_channel(
      {{"tensord.envelope", {}, {DType::kUInt8, {4096 + 100}, {}}}}, {.slots = 1});
  EXPECT_EQ(shm::free_form_capacity(channel), 100);
}

TEST(SegmentFormat, ATableIsPinned) {
  using shm::TableHead;
  using Numbers = std::vector<std::uint64_t>;
  EXPECT_EQ((Numbers{shm::kTableFormat, offsetof(TableHead, appended), offsetof(TableHead, floor),
                     offsetof(TableHead, signal), offsetof(TableHead, region_count),
                     offsetof(shm::Region, present_bytes), shm::table_head_bytes(2)}),
            (Numbers{4, 0, 8, 16, 20, 8, 96}));
  const Field vector = Field::fixed("v", {6}, DType::kFloat32);
  const auto in_units = [](const TableSpec& spec) {
    const shm::TableLayout layout(spec);
    Numbers numbers = {layout.positions};
    for (const std::uint64_t start : layout.starts) numbers.push_back(start >> 16);
    return numbers;
  };
  EXPECT_EQ(in_units({{vector, Field::text("t")}, 0, 2 << 20}), (Numbers{65537, 1, 26, 35, 67}));
  EXPECT_EQ(
      in_units({{Field::bytes("a"), Field::variable("b", DType::kInt8)}, 0, kMaxBytes}),
      (Numbers{(1UL << 38) + 1, 1, (1 << 25) + 2, (2 << 25) + 2, (3 << 25) + 3, (4 << 25) + 3}));
  EXPECT_EQ(in_units({{vector}, 100}), (Numbers{100 + 10922, 1, 6}));
  EXPECT_EQ(in_units({{vector}, 1 << 20}), (Numbers{9 << 17, 1, 1 + 432}));
}

// The next release must be able to undo what a writer of this one has left.
TEST(SegmentFormat, AnUndoLogIsPinned) {
  using shm::LogLayout, shm::make_header;
  using Numbers = std::vector<std::uint64_t>;
  const auto parts = [](const shm::Header& header) {
    const LogLayout layout(header);
    return Numbers{header.format_version, header.undo_bytes, layout.records_offset(),
                   layout.blocks_offset(), layout.bytes()};
  };
  EXPECT_EQ(parts(make_header(1, 1, 1 << 20, kMaxBytes)),
            (Numbers{2, 1 << 20, 4160, 26752, 26752 + (1 << 20)}));
  EXPECT_EQ(parts(make_header(1, 1, 1 << 20, 100)), (Numbers{2, 128, 4160, 4224, 4352}));
  EXPECT_EQ((Numbers{offsetof(shm::Header, undo_bytes), offsetof(shm::LogHead, commit),
                     offsetof(shm::LogRecord, seal), shm::LogRecord::kCountBits, shm::kFailed}),
            (Numbers{56, 8, 8, 7, 8}));

  constexpr std::uint64_t kSplitMix = 0xE220A8397B1DCDAF;  // Its first number from the seed 0.
  EXPECT_EQ((Numbers{shm::end_seal(0, 0), shm::saved_seal(0, 0), shm::commit_seal(UINT64_MAX, 0)}),
            Numbers(3, kSplitMix));
  EXPECT_EQ(shm::reserved_seal(0, 0, 5), shm::hash_pair(kSplitMix, 5));
  alignas(shm::kBlockBytes) std::array<std::uint64_t, 16> words{};
  words[6] = 1;
  words[15] = 3;
  EXPECT_EQ(ops::sum_of(std::as_bytes(std::span(words))), 1 + 3 + ((10 * 1 + 1 * 3ULL) << 32));
}

TEST(SegmentFormat, ANewerOrOverwrittenHeaderIsRefused) {
  const test::TemporaryFolder folder;
  const Fd file = open_file(folder / "segment", O_RDWR | O_CREAT);
  const auto read_back = [&](const std::function<void(shm::Header&)>& change) {
    shm::Header header = shm::make_header(7, 1, 100);
    write_at(file.get(), bytes_of('x'), shm::file_bytes(header) - 1);
    change(header);
    write_at(file.get(), bytes_of(header), 0);
    return shm::read_header(file.get(), 7);
  };
  EXPECT_EQ(read_back([](shm::Header&) {}).lock_count, 1);
  EXPECT_ERROR(kUnsupported, "has format 6",
               read_back([](shm::Header& h) { h.format_version = 6; }));
  EXPECT_EQ(read_back([](shm::Header& h) { h.format_version = 3; }).format_version,
            shm::kSealedFormat);
  EXPECT_ERROR(kUnavailable, "damaged", read_back([](shm::Header& h) { h.format_version = 2; }));
  EXPECT_ERROR(kUnavailable, "damaged", read_back([](shm::Header& h) { h.undo_bytes = 64; }));
  EXPECT_ERROR(kUnavailable, "damaged", read_back([](shm::Header& h) { h.magic[0] = 0; }));
  EXPECT_ERROR(kUnavailable, "damaged", read_back([](shm::Header& h) { h.lock_count = 100'000; }));
  EXPECT_ERROR(kUnavailable, "damaged",
               read_back([](shm::Header& h) { h.data_bytes = UINT64_MAX; }));
}

TEST(CatalogFormat, Version1Opens) {
  const test::TemporaryFolder folder;
  server::sqlite::Database(folder / "db").execute(R"(
    CREATE TABLE store (id); INSERT INTO store VALUES (-2);
    CREATE TABLE segments (id INTEGER PRIMARY KEY, kind, ticket, slot_count, data_bytes, gpu);
    INSERT INTO segments VALUES (5, 2, x'01000000000000000200000000000000', 3, 65536, NULL);
    INSERT INTO segments VALUES (6, 1, x'01000000000000000200000000000000', 1, 4096,
      x'0a0147' || x'1008' || x'1802' || x'220168' || x'2805');
    CREATE TABLE entries (revision INTEGER PRIMARY KEY, name, kind, segment, contents);
    INSERT INTO entries VALUES (9, x'6d', 2, 5,
      x'0a17' || x'0a0177' || x'1206080110401818' || x'180c' || x'22020203' || x'2a020301' || x'3000'
      || x'12060a016b120176');
    INSERT INTO segments VALUES (7, 5, x'01000000000000000200000000000000', 2, 4096, NULL);
    INSERT INTO entries VALUES (8, x'63', 3, 7, x'0a09' || x'120510c0021801' || x'1802' || x'1a0408021002');
    CREATE TABLE changes (position INTEGER PRIMARY KEY, revision, request_id);
    INSERT INTO changes VALUES (10, 10, 77);
    CREATE TABLE pins (id INTEGER PRIMARY KEY, segment, expiry_unix_micros);
    INSERT INTO pins VALUES (8, 5, 2000000);
    CREATE TABLE strays (id INTEGER PRIMARY KEY); INSERT INTO strays VALUES (4);
    PRAGMA user_version = 1;)");
  const auto [is_blank, snapshot, problems] = server::read_catalog(folder / "db");
  EXPECT_EQ(problems, std::vector<std::string>());
  Catalog catalog(folder / "db", snapshot);
  EXPECT_EQ(catalog.store_id(), UINT64_MAX - 1);
  const server::SegmentRecord segment = snapshot.segments.at(0);
  EXPECT_EQ(std::tuple(segment.kind, segment.ticket, segment.header.id, segment.header.lock_count,
                       segment.header.data_bytes),
            std::tuple(server::SegmentKind::kBundle, shm::Ticket{1, 2}, 5, 3, 65536));
  EXPECT_FALSE(segment.gpu);
  const GpuBuffer gpu = snapshot.segments.at(1).gpu.value();
  EXPECT_EQ(std::tuple(gpu.uuid, gpu.bytes, gpu.sharing, gpu.ipc_handle, gpu.grace.count()),
            std::tuple("G", 8, CudaSharing::kIpc, "h", 5));
  EXPECT_EQ(snapshot.strays, std::vector<shm::SegmentId>{4});
  const server::EntryRecord& channel = snapshot.entries.at(0).second;
  EXPECT_EQ(std::pair(channel.kind, channel.contents.queue),
            std::pair(EntryKind::kChannel, std::optional(Queue{2, true})));
  const auto& [name, entry] = snapshot.entries.at(1);
  EXPECT_EQ(name, "m");
  const Member& member = entry.contents.members.at(0);
  EXPECT_EQ(std::tuple(entry.kind, entry.revision, entry.segment),
            std::tuple(EntryKind::kBundle, 9, 5));
  EXPECT_EQ(std::tuple(member.key, member.storage, member.layout),
            std::tuple("w", Storage{1, 64, 24}, contiguous_layout({2, 3}, DType::kFloat32)));
  EXPECT_EQ(entry.contents.metadata.at("k"), "v");
  EXPECT_EQ(snapshot.pins.at(0).expiry.time_since_epoch(), std::chrono::seconds(2));
  EXPECT_EQ(catalog.revision_made_by(77), 10);
  EXPECT_EQ(catalog.change(std::array{Catalog::Rebinding{"m", 9}}, 0), 11);
}

}  // namespace
}  // namespace tensord
