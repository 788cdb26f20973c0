execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
  src/argument.cc src/autograd.cc src/bridge.cc src/bundle.cc src/call.cc src/channel.cc
  src/comparison.cc src/description.cc src/exports.cc src/feed.cc src/free_form.cc src/indexing.cc
  src/locks.cc src/module.cc src/new_array.cc src/ops.cc src/plain_array.cc src/reports.cc
  src/slots.cc src/store.cc src/table.cc src/table_input.cc src/views.cc)
target_compile_options(nanobind-static PRIVATE -w)
target_include_directories(_native PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(_native PRIVATE tensord::client)
target_link_options(_native PRIVATE LINKER:--wrap=__gxx_personality_v0)  # See src/call.cc.
target_link_options(_native PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

if(NOT SKBUILD)
  # With <build>/python on PYTHONPATH, the package runs from the sources.
  set(package ${CMAKE_CURRENT_BINARY_DIR}/tensord)
  set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
  file(MAKE_DIRECTORY ${package})
  file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/tensord tensord/*.py*)
  foreach(source ${sources})
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/tensord/${source} ${package}/${source} SYMBOLIC)
  endforeach()
endif()
