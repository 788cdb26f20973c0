// Builds a small model in shared memory, publishes it as a bundle, and saves it as safetensors.
//
//   make_checkpoint FILE
#include <tensord/tensord.h>

#include <iostream>

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::cerr << "usage: make_checkpoint FILE\n";
    return 2;
  }
  const tensord::Store store = tensord::temporary();
  tensord::StagedBundle model = store.stage("model",
                                            {{"hidden.bias", {256}},
                                             {"hidden.weight", {256, 784}},
                                             {"output.bias", {10}},
                                             {"output.weight", {10, 256}}},
                                            {.metadata = {{"format", "pt"}}});
  std::uint64_t seed = 0;
  for (const auto& [key, tensor] : model.members()) tensor.normal_(0, 0.02, ++seed);
  model.commit();
  store.save("model", argv[1]);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "make_checkpoint: " << error.what() << '\n';
  return 1;
}
