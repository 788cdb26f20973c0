// Attaches to a tensor of a loaded model, without a copy, and updates it in place. Run several at
// once: each step holds the tensor's lock, so none is lost.
//
//   update_weights NAME:KEY STEPS DELTA
#include <tensord/tensord.h>
#include <unistd.h>

#include <iostream>
#include <string>

int main(int argc, char** argv) try {
  if (argc != 4) {
    std::cerr << "usage: update_weights NAME:KEY STEPS DELTA\n";
    return 2;
  }
  const tensord::Tensor weights = tensord::connect().open(argv[1]);
  const int steps = std::stoi(argv[2]);
  const double delta = std::stod(argv[3]);
  for (int step = 0; step < steps; ++step) weights.add_(delta);
  std::cout << "process " + std::to_string(getpid()) + " added " + argv[3] + " to " +
                   weights.name() + " " + argv[2] + " times\n";
  return 0;
} catch (const std::exception& error) {
  std::cerr << "update_weights: " << error.what() << '\n';
  return 1;
}
