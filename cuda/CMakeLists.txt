add_library(tensord_cuda STATIC no_cuda.cc)
target_link_libraries(tensord_cuda PUBLIC tensord_core)
