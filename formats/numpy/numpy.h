// NumPy's formats: .npy is one array, and .npz is a zip archive of them.
#pragma once

#include <memory>
#include <span>

#include "formats/source.h"

namespace tensord::formats {

std::unique_ptr<Source> open_npy(const std::string& path);
void write_npy(int fd, const ops::View& view);

// Metadata is the archive's comment, as JSON.
std::unique_ptr<Source> open_npz(const std::string& path);
void write_npz(int fd, std::span<const NamedView> tensors, const Metadata& metadata);

// Whether a zip archive is one of torch.save's.
bool is_pytorch_archive(int fd);

}  // namespace tensord::formats
