// tensord: tensors in shared memory. This header brings in the whole library, apart from the
// optional <tensord/eigen.h> and <tensord/torch.h>.
//
// Handles are cheap to copy, safe to share between threads, and usable in a forked child. Failures
// throw tensord::Error.
#pragma once

#include <tensord/bundle.h>
#include <tensord/channel.h>
#include <tensord/cuda.h>
#include <tensord/dlpack.h>
#include <tensord/error.h>
#include <tensord/interrupt.h>
#include <tensord/lock_context.h>
#include <tensord/pending_lock.h>
#include <tensord/settings.h>
#include <tensord/store.h>
#include <tensord/table.h>
#include <tensord/tensor.h>
