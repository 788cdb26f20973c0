find_program(TENSORD_PROTOC protoc REQUIRED)
find_program(TENSORD_GRPC_PLUGIN grpc_cpp_plugin REQUIRED)

# Generates the messages into a folder of the target's own, and compiles convert.cc against them.
function(tensord_add_proto_library target)
  cmake_parse_arguments(ARG "" "CPP_OPTIONS" "EXTRA_FLAGS;EXTRA_SOURCES" ${ARGN})
  set(out ${CMAKE_CURRENT_BINARY_DIR}/${target})
  set(protos tensord/v1/tensord.proto packed_entry.proto reference.proto rich_status.proto)
  set(generated tensord/v1/tensord.pb.cc packed_entry.pb.cc reference.pb.cc rich_status.pb.cc ${ARG_EXTRA_SOURCES})
  list(TRANSFORM generated PREPEND ${out}/)
  list(TRANSFORM generated REPLACE "\\.cc$" ".h" OUTPUT_VARIABLE headers)
  list(TRANSFORM ARG_EXTRA_FLAGS REPLACE "<out>" ${out})
  file(MAKE_DIRECTORY ${out})
  add_custom_command(
    OUTPUT ${generated} ${headers}
    COMMAND ${TENSORD_PROTOC} -I. --cpp_out=${ARG_CPP_OPTIONS}${out} ${ARG_EXTRA_FLAGS} ${protos}
    DEPENDS ${protos}
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
    VERBATIM)
  set_source_files_properties(${generated} PROPERTIES COMPILE_OPTIONS -w)
  add_library(${target} STATIC checksum.cc convert.cc ${generated})
  target_include_directories(${target} SYSTEM PUBLIC ${out})
  target_link_libraries(${target} PUBLIC tensord_os PRIVATE PkgConfig::xxhash)
endfunction()

tensord_add_proto_library(tensord_proto_lite CPP_OPTIONS lite:)
target_link_libraries(tensord_proto_lite PUBLIC PkgConfig::protobuf_lite)

tensord_add_proto_library(tensord_proto
  EXTRA_FLAGS --grpc_out=<out> --plugin=protoc-gen-grpc=${TENSORD_GRPC_PLUGIN}
  EXTRA_SOURCES tensord/v1/tensord.grpc.pb.cc)
target_link_libraries(tensord_proto PUBLIC PkgConfig::grpc)
