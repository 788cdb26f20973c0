add_library(tensord_formats STATIC atomic_file.cc safetensors.cc tensor_io.cc)
target_link_libraries(tensord_formats PUBLIC tensord_ops PRIVATE nlohmann_json::nlohmann_json)
