add_executable(tensorctl
  arguments.cc commands.cc deferred_stop.cc main.cc op.cc python_helper.cc report.cc top.cc values.cc)
target_include_directories(tensorctl PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(tensorctl PRIVATE tensord::client CLI11::CLI11 nlohmann_json::nlohmann_json)
set_target_properties(tensorctl PROPERTIES INSTALL_RPATH "$ORIGIN/${TENSORD_LIB_FROM_BIN}")
