// For the Python package: the quickest way to a lock that is free.
#pragma once

#include <tensord/lock_context.h>
#include <tensord/tensor.h>

namespace tensord::internal {

// Takes the lock into `empty` as read() or write() would in that context, if the context's last
// guard can serve again. Returns whether it could. It never waits, so it needs no Interrupter.
TENSORD_API bool try_lock_again(LockContext& context, const Tensor& tensor, bool writes,
                                Guard& empty);

}  // namespace tensord::internal
