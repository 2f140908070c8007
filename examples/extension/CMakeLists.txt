cmake_minimum_required(VERSION 3.18...3.31)
project(rms_norm LANGUAGES C)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(dlbridge CONFIG REQUIRED)

python_add_library(_kernels MODULE kernels.c)
target_compile_definitions(_kernels PRIVATE Py_LIMITED_API=0x030A0000)
target_link_libraries(_kernels PRIVATE dlbridge::dlbridge)
install(TARGETS _kernels DESTINATION rms_norm)
