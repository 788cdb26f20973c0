# An object library, so that the shared client library exports all of core's public functions.
add_library(tensord_core OBJECT
  cast.cc contents.cc device.cc dtypes.cc fail.cc fields.cc layout.cc names.cc text.cc views.cc)
target_include_directories(tensord_core PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR})
target_link_libraries(tensord_core PUBLIC Threads::Threads)
