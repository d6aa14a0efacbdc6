cmake_minimum_required(VERSION 3.20)
project(halide_torch LANGUAGES CXX)

set(HALIDE_TORCH_OPS_DIR "${PROJECT_SOURCE_DIR}/build/ops" CACHE PATH "Output of build_ops.py")
set(HALIDE_TORCH_OUTPUT_DIR "${PROJECT_SOURCE_DIR}/halide_torch" CACHE PATH "Where _C goes")
option(HALIDE_TORCH_SANITIZE "Build the launcher with AddressSanitizer and UBSan" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m pybind11 --cmakedir
  OUTPUT_VARIABLE pybind11_DIR OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE no_pybind11)
if(no_pybind11)
  message(FATAL_ERROR "Run: ${Python_EXECUTABLE} -m pip install pybind11 'halide==21.*'")
endif()
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

# The generators decide which libraries there are, so they run while configuring.
file(GLOB_RECURSE generator_sources CONFIGURE_DEPENDS generators/*.py halide_torch/_compiler/*.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${generator_sources})
execute_process(
  COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/build_ops.py" -o "${HALIDE_TORCH_OPS_DIR}"
  COMMAND_ERROR_IS_FATAL ANY)
include("${HALIDE_TORCH_OPS_DIR}/libraries.cmake")

file(GLOB launcher_sources CONFIGURE_DEPENDS halide_torch/csrc/*.cpp)
pybind11_add_module(_C NO_EXTRAS ${launcher_sources} "${HALIDE_TORCH_OPS_DIR}/library.cpp")
target_compile_features(_C PRIVATE cxx_std_17)
target_include_directories(_C PRIVATE halide_torch/csrc)
target_include_directories(_C SYSTEM PRIVATE "${HALIDE_TORCH_OPS_DIR}/include")
target_link_libraries(_C PRIVATE ${HALIDE_TORCH_LIBRARIES} Threads::Threads ${CMAKE_DL_LIBS})
# The generator expression stops multi-configuration tools from adding a subfolder.
set_target_properties(_C PROPERTIES LIBRARY_OUTPUT_DIRECTORY "$<1:${HALIDE_TORCH_OUTPUT_DIR}>")
# The extension embeds Halide's runtime.
file(COPY "${HALIDE_TORCH_OPS_DIR}/LICENSE-Halide.txt" DESTINATION "${HALIDE_TORCH_OUTPUT_DIR}")

if(MSVC)
  target_compile_options(_C PRIVATE /W4)
else()
  target_compile_options(_C PRIVATE -Wall -Wextra)
endif()

# Each library has its own Halide runtime; exported, they would replace one another's symbols.
if(APPLE)
  target_link_options(_C PRIVATE "LINKER:-exported_symbol,_PyInit__C")
elseif(NOT WIN32)
  target_link_options(_C PRIVATE "LINKER:--exclude-libs,ALL" "LINKER:--gc-sections")
endif()

if(HALIDE_TORCH_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(_C PRIVATE ${sanitizers} -g -O1)
  target_link_options(_C PRIVATE ${sanitizers})
endif()
