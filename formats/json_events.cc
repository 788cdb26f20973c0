#include "formats/json_events.h"

#include <nlohmann/json.hpp>

#include "core/fail.h"

namespace tensord::formats {
namespace {

using Json = nlohmann::json;

struct BufferedText {
  bool at_end() {
    if (next == size) {
      next = 0;
      size = read(buffer);
    }
    return size == 0;
  }

  const TextReader& read;
  std::array<std::byte, 16 << 10> buffer{};
  std::size_t next = 0;
  std::size_t size = 0;
};

// What the parser takes its input from. It is only ever compared with the end.
struct TextIterator {
  // NOLINTBEGIN(readability-identifier-naming): the standard's names
  using iterator_category = std::input_iterator_tag;
  using value_type = char;
  using difference_type = std::ptrdiff_t;
  using reference = char;
  using pointer = void;
  // NOLINTEND(readability-identifier-naming)

  char operator*() const { return static_cast<char>(text->buffer[text->next]); }
  void operator++() const { ++text->next; }
  bool operator==(const TextIterator& /*end*/) const { return text->at_end(); }

  BufferedText* text;
};

// The parser's SAX interface.
class EventMaker {
 public:
  using enum JsonEvent::Type;

  explicit EventMaker(const std::function<void(const JsonEvent&)>& on_event)
      : on_event_(on_event) {}

  bool null() { return emit(kNull); }
  bool boolean(bool /*value*/) { return emit(kOther); }
  bool number_integer(std::int64_t /*value*/) { return emit(kOther); }
  bool number_unsigned(std::uint64_t value) { return emit(kWhole, {}, value); }
  bool number_float(double /*value*/, const std::string& /*text*/) { return emit(kOther); }
  bool string(const std::string& text) { return emit(kString, text); }
  bool binary(const Json::binary_t& /*value*/) { return emit(kOther); }
  bool start_object(std::size_t /*size*/) { return enter(kObject); }
  bool start_array(std::size_t /*size*/) { return enter(kArray); }
  bool end_object() { return leave(); }
  bool end_array() { return leave(); }
  bool key(std::string& key) {
    key_.swap(key);
    return true;
  }

  template <typename Cause>
  static bool parse_error(std::size_t byte, const std::string& /*token*/, const Cause& /*cause*/) {
    if (std::is_same_v<Cause, Json::out_of_range>)
      fail_invalid("its JSON has a number that is out of range");
    fail_invalid("it is not valid JSON in UTF-8, at byte ", byte);
  }

 private:
  static constexpr int kMaxDepth = 8;

  bool emit(JsonEvent::Type type, std::string_view text = {}, std::uint64_t whole = 0) {
    if (depth_ > kMaxDepth) fail_invalid("its JSON nests more than ", kMaxDepth, " deep");
    on_event_({type, depth_, key_, text, whole});
    key_.clear();
    return true;
  }

  bool enter(JsonEvent::Type type) {
    emit(type);
    ++depth_;
    return true;
  }

  bool leave() {
    --depth_;
    return emit(kEnd);
  }

  const std::function<void(const JsonEvent&)>& on_event_;
  std::string key_;
  int depth_ = 0;
};

}  // namespace

TextReader reader_of_text(std::string_view text) {
  return [text](std::span<std::byte> into) mutable {
    const std::size_t size = text.copy(reinterpret_cast<char*>(into.data()), into.size());
    text.remove_prefix(size);
    return size;
  };
}

void read_json(const TextReader& read, const std::function<void(const JsonEvent&)>& on_event) {
  BufferedText text{read};
  EventMaker maker(on_event);
  Json::sax_parse(TextIterator{&text}, TextIterator{&text}, &maker);
}

std::string json_string(std::string_view text) { return Json(text).dump(); }

}  // namespace tensord::formats
