# This folder also builds by itself, against an installed tensord.
cmake_minimum_required(VERSION 3.25)
if(NOT TARGET tensord::client)
  project(tensord_examples LANGUAGES CXX)
  find_package(tensord REQUIRED)
endif()

foreach(example make_checkpoint send_frames survive_a_kill update_weights)
  add_executable(${example} ${example}.cc)
  target_link_libraries(${example} PRIVATE tensord::client)
endforeach()
