// A libtorch worker that classifies points with whichever weights train.py has published last. It
// never copies them, and each answer is from one whole version.
#include <tensord/tensord.h>
#include <tensord/torch.h>
#include <torch/nn/modules/linear.h>

#include <iostream>

namespace {

// The same layers and names as in train.py.
struct Classifier : torch::nn::Module {
  at::Tensor forward(const at::Tensor& points) {
    return output(middle(input(points).tanh()).tanh());
  }

  torch::nn::Linear input = register_module("input", torch::nn::Linear(2, 64));
  torch::nn::Linear middle = register_module("middle", torch::nn::Linear(64, 64));
  torch::nn::Linear output = register_module("output", torch::nn::Linear(64, 2));
};

}  // namespace

int main() try {
  using namespace std::chrono_literals;
  const tensord::Store store = tensord::connect();
  const tensord::Channel requests = store.channel("requests", 60s);
  const tensord::Channel answers = store.channel("answers", 60s);

  Classifier model;
  tensord::Bundle weights = store.bundle("classifier", {.timeout = 60s});
  tensord::load_into(model, weights);

  const c10::InferenceMode no_gradients;
  // If this process dies with a request, another worker gets it.
  while (const std::optional<tensord::Message> request = requests.next()) {
    if (weights.stale()) {  // It asks shared memory, and not the daemon.
      weights = store.bundle("classifier");
      tensord::load_into(model, weights);
    }
    const at::Tensor logits = model.forward(tensord::to_torch(request->tensor()));
    answers.put({{"logits", logits}}, {{"request", std::to_string(request->sequence())},
                                       {"version", std::to_string(weights.version())}});
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "serve_module: " << error.what() << '\n';
  return 1;
}
