// A camera of sorts: draws frames straight into a channel's slots. examples/python/read_frames.py
// starts it and reads them.
//
//   send_frames CHANNEL COUNT
#include <tensord/tensord.h>

#include <algorithm>
#include <iostream>

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: send_frames CHANNEL COUNT\n";
    return 2;
  }
  try {
    const tensord::Channel frames =
        tensord::connect().channel(argv[1], {480, 640, 3}, tensord::DType::kUInt8);
    for (int frame = 0, count = std::stoi(argv[2]); frame < count; ++frame) {
      tensord::Slot slot = frames.send();
      const std::span<std::uint8_t> pixels = slot.span<std::uint8_t>();
      std::fill(pixels.begin(), pixels.end(), static_cast<std::uint8_t>(frame));
      slot.commit();  // Without this, as after an exception or a kill, nothing is sent.
    }
    frames.close_send();
  } catch (const std::exception& error) {
    std::cerr << "send_frames: " << error.what() << '\n';
    return 1;
  }
}
