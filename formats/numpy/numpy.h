// NumPy's formats: .npy is one array, and .npz is a zip archive of them.
#pragma once

#include <memory>
#include <span>

#include "formats/skip.h"
#include "formats/source.h"

namespace tensord::formats {

std::unique_ptr<Source> open_npy(const std::string& path);
void write_npy(int fd, const ops::View& view);

// Metadata is JSON, in the archive's comment or in an entry that np.load does not see.
std::unique_ptr<Source> open_npz(const std::string& path, const Skip& skip);
void write_npz(int fd, std::span<const NamedView> tensors, Metadata metadata);

// Whether a zip archive is one of torch.save's.
bool is_pytorch_archive(int fd);

}  // namespace tensord::formats
