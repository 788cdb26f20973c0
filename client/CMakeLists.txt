add_library(tensord_client SHARED
  bundle/bundle.cc bundle/copy_on_write.cc bundle/publish.cc channel/channel.cc channel/slots.cc
  channel/window.cc rpc/daemon_link.cc rpc/grpc_connection.cc
  rpc/remote_daemon.cc rpc/tls_wire.cc rpc/wire.cc store/attach.cc store/connect.cc store/draft.cc
  store/launcher.cc store/private_store.cc store/pull.cc store/references.cc store/reports.cc store/store.cc
  store/store_files.cc store/store_impl.cc tensor/gpu_data.cc tensor/locks.cc tensor/operands.cc
  tensor/tensor.cc tensor/tensor_copies.cc tensor/tensor_ops.cc tensor/tensor_views.cc)
add_library(tensord::client ALIAS tensord_client)
set_target_properties(tensord_client PROPERTIES
  OUTPUT_NAME tensord
  EXPORT_NAME client
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_compile_features(tensord_client PUBLIC cxx_std_20)
target_include_directories(tensord_client PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_definitions(tensord_client PRIVATE
  TENSORD_VERSION="${PROJECT_VERSION}" TENSORD_BIN_FROM_LIB="${TENSORD_BIN_FROM_LIB}")
target_link_libraries(tensord_client PRIVATE
  tensord_core tensord_shm tensord_ops tensord_cuda tensord_formats tensord_proto_lite
  OpenSSL::SSL PkgConfig::nghttp2 ${CMAKE_DL_LIBS})
# Never unloaded: its threads and its thread-exit handler would outlive the code.
target_link_options(tensord_client PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:-z,nodelete LINKER:-Bsymbolic-functions)
add_dependencies(tensord_client tensord tensord_hdf5)  # It starts one, and loads the other.
