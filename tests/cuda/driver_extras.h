// The driver's functions that the tests need besides the library's, in the form of cuda/driver.h.
#pragma once

#define TENSORD_CUDA_TEST_FUNCTIONS(X)          \
  X(wait_for_word, cuStreamWaitValue32, 11070)  \
  X(query_stream, cuStreamQuery, 2000)          \
  X(host_flags, cuMemHostGetFlags, 2030)        \
  X(set_words, cuMemsetD32Async, 3020)          \
  X(begin_capture, cuStreamBeginCapture, 10010) \
  X(end_capture, cuStreamEndCapture, 10000)
