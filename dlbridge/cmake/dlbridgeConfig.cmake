# find_package(dlbridge CONFIG) gives the target dlbridge::dlbridge, which is only headers.
get_filename_component(dlbridge_INCLUDE_DIR "${CMAKE_CURRENT_LIST_DIR}/../include" ABSOLUTE)
if(NOT TARGET dlbridge::dlbridge)
  add_library(dlbridge::dlbridge INTERFACE IMPORTED)
  set_target_properties(dlbridge::dlbridge PROPERTIES INTERFACE_INCLUDE_DIRECTORIES
                                                      "${dlbridge_INCLUDE_DIR}")
endif()
