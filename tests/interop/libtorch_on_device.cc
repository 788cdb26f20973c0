// <tensord/torch.h> on the device that is given, with the daemon of connect(). The GPU check builds
// this where it runs, against the PyTorch that is there, so it needs no test library. On the CPU it
// checks the checks themselves.
#include <c10/core/StreamGuard.h>
#include <tensord/tensord.h>
#include <tensord/torch.h>
#include <torch/nn/modules/linear.h>

#include <iostream>

namespace tensord::test {
namespace {

void require(bool holds, const char* claim) {
  if (!holds) throw std::runtime_error(std::string("it is not so that ") + claim);
}

void share_views(const Store& store, at::Device device) {
  const at::Tensor theirs = at::arange(12, at::device(device).dtype(at::kFloat)).view({3, 4});
  const Tensor ours = store.put("views", theirs.t());
  require(to_string(ours.device()) == device.str(), "put keeps the device");
  const Tensor part = ours.slice(0, 1).t();
  require(to_torch(part).device() == device, "a view is on that device");
  require(to_torch(part).data_ptr() == part.data_ptr(), "a view is the same memory");
  require(to_torch(part).equal(theirs.slice(1, 1)), "a view has the strides");
  {
    const Guard guard = ours.write();
    to_torch(ours).mul_(2);
  }
  ours.add_(theirs.t()).add_(theirs.t().cpu());
  require(to_torch(ours.cpu()).equal(theirs.t().cpu() * 4), "each side sees the other's writes");
}

void serve_a_module(const Store& store, at::Device device) {
  torch::nn::Linear trained(3, 4);
  trained->to(device);
  store.publish("layer", state_of(trained));
  torch::nn::Linear served(3, 4);
  load_into(served, store.bundle("layer"));
  store.remove("layer");
  const at::Tensor x = at::rand({8, 3}, device);
  require(served(x).equal(trained(x)), "a module from the CPU runs on the bundle's device");
  served(x).sum().backward();
  require(served->bias.grad().equal(at::full({4}, 8.0F, device)), "it gets gradients there");
}

// Only the first round loads kernels and allocates, which may wait for the GPU.
void wait_for_libtorchs_stream(const Store& store, at::Device device) {
  const c10::impl::VirtualGuardImpl backend(device.type());
  const c10::StreamGuard current(backend.getStreamFromGlobalPool(device));
  const at::Tensor busy = at::ones({1 << 28}, device);
  const auto delay = [&] {
    for (int i = 0; i < 100; ++i) busy.neg_();
  };
  const Tensor ours = store.create(kUnnamed, {}, DType::kComplex64, {.device = device.str()});
  for (const float value : {1.0F, 2.0F, 3.0F}) {
    const at::Tensor z = at::full({}, c10::complex<float>(0, value), device);
    delay();
    ours.copy_(z * 2);
    require(ours.item<std::complex<float>>().imag() == 2 * value, "an op waits for its operand");

    const StreamScope other(nullptr);
    delay();
    ours.copy_(z.conj());
    require(ours.item<std::complex<float>>().imag() == -value,
            "from_torch finishes its own work, though another stream is named");
  }
}

}  // namespace
}  // namespace tensord::test

int main(int argc, char** argv) try {
  const at::Device device(argc > 1 ? argv[1] : "cuda:0");
  const tensord::Store store = tensord::connect();
  tensord::test::share_views(store, device);
  tensord::test::serve_a_module(store, device);
  if (device.is_cuda()) tensord::test::wait_for_libtorchs_stream(store, device);
} catch (const std::exception& error) {
  std::cerr << "libtorch_on_device: error: " << error.what() << '\n';
  return 1;
}
